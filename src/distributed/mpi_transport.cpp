#include "distributed/mpi_transport.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <charconv>
#include <list>
#include <mutex>
#include <thread>

#include "core/error.h"
#include "core/system.h"
#include "distributed/mpi_library.h"
#include "distributed/system.h"

namespace whelp {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr int kControlTag = 1;
constexpr const char* kRemedy = "Name the launcher's own libmpi in WHELP_MPI, or set that to off to train alone";

int number_in(const char* variable) {
  const std::string text = environment_value(variable);
  int number = -1;
  std::from_chars(text.data(), text.data() + text.size(), number);
  return number;
}

/// The shell of `srun --pty` or `salloc` is a task of a step, and hands its variables to all that is typed into it,
/// another srun included. But it gives each command a process group of its own, whereas what srun starts stays in its
/// task's.
bool is_typed_into_slurm_shell() {
  return !environment_value("SLURM_PTY_PORT").empty() && !shares_process_group(number_in("SLURM_TASK_PID"));
}

MpiLibrary find_library(const MpiLaunch& launch) {
  std::vector<std::string> files{"libmpi.so.40", "libmpi.40.dylib", "libmpi.so.12", "libmpich.so.12"};
  if (launch.prefers_mpich) std::ranges::rotate(files, files.begin() + 2);
  if (const std::string named = environment_value("WHELP_MPI"); !named.empty()) files = {named};
  std::string reason;
  for (const std::string& file : files) {
    try {
      return MpiLibrary(file);
    } catch (const Error& error) {
      if (reason.empty()) reason = error.what();
    }
  }
  refuse("a launcher started this process as a rank, but MPI cannot be loaded ({}). {}", reason, kRemedy);
}

void check_mpi(int status, const char* doing) {
  if (status != 0) fail("MPI failed while {}, with error {}", doing, status);
}

/// MPI starts only once in a process, and may hold on to the memory of a transfer that never ends.
struct Session : MpiLibrary {
  struct Sending {
    ControlMessage message;
    Handle request = 0;
  };

  explicit Session(const MpiLaunch& launch) : MpiLibrary(find_library(launch)) {
    int threading = 0;
    initialized(&is_borrowed);
    check_mpi(
        is_borrowed != 0 ? query_thread(&threading) : init_thread(nullptr, nullptr, kThreadSerialized, &threading),
        "starting");
    if (threading < kThreadSerialized) refuse("this MPI runs without MPI_THREAD_SERIALIZED, which whelp needs");
    check_mpi(comm_dup(world, &comm), "starting");
    comm_set_errhandler(comm, errors_return);
    comm_rank(comm, &rank);
    comm_size(comm, &size);
    if (rank != launch.rank || size != launch.ranks) {
      refuse("this is rank {} of {} for the launcher, but {} of {} for MPI; srun may need SLURM_MPI_TYPE=pmix. {}",
             launch.rank, launch.ranks, rank, size, kRemedy);
    }
  }
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;
  /// Finalizing waits for every rank, so it is left out after a failure.
  ~Session() {
    int is_over = 0;
    finalized(&is_over);
    if (is_borrowed != 0 || is_over != 0 || is_severed) return;
    if (has_parted || meet(true) == 0) finalize();
  }

  /// Waits until each rank has come to its next run or to its exit, and gives MPI's status. Ranks that leave take part,
  /// or one that goes on to train would wait for them for ever.
  int meet(bool is_leaving) {
    leavers = is_leaving ? 1 : 0;
    Handle request = 0;
    int result = iallreduce(in_place, &leavers, 1, floats, sum, comm, &request);
    for (int is_done = 0; result == 0 && is_done == 0; std::this_thread::sleep_for(1ms)) {
      Status status{};
      result = test(&request, &is_done, &status);
    }
    has_parted = leavers > 0;
    return result;
  }

  Handle comm = 0;
  int rank = 0;
  int size = 0;
  int is_borrowed = 0;
  bool is_severed = false;
  /// Some rank is exiting, so there is no further meeting.
  bool has_parted = false;
  float leavers = 0;
  std::mutex mutex;
  std::vector<std::byte> summed;
  std::list<Sending> sendings;
};

/// No call into MPI waits for another rank, so the two threads can take turns at it.
class MpiTransport final : public Transport {
 public:
  explicit MpiTransport(Session& mpi) : Transport(mpi.rank, mpi.size), mpi_(mpi) {}
  ~MpiTransport() override {
    for (const auto start = Clock::now(); !mpi_.sendings.empty() && Clock::now() - start < 1s;) forget_sent_messages();
  }

  void all_reduce(Numbers numbers, const std::function<void()>& check) override {
    const auto bytes = std::visit([](auto own) { return std::as_writable_bytes(own); }, numbers);
    const auto count = static_cast<int>(std::visit([](auto own) { return own.size(); }, numbers));
    const MpiLibrary::Handle type = std::holds_alternative<std::span<float>>(numbers) ? mpi_.floats : mpi_.doubles;
    check();
    mpi_.summed.assign(bytes.begin(), bytes.end());
    MpiLibrary::Handle request = 0;
    locked(
        [&] { return mpi_.iallreduce(mpi_.in_place, mpi_.summed.data(), count, type, mpi_.sum, mpi_.comm, &request); });

    // Bytes move only within calls, but a long wait is for a rank that is busy, and that may want this core.
    const Clock::time_point start = Clock::now();
    for (int is_done = 0;;) {
      MpiLibrary::Status status{};
      locked([&] { return mpi_.test(&request, &is_done, &status); });
      if (is_done != 0) break;
      check();
      Clock::now() - start < 100ms ? std::this_thread::yield() : std::this_thread::sleep_for(50us);
    }
    std::ranges::copy(mpi_.summed, bytes.begin());
  }

  void send(int to, const ControlMessage& message) override {
    const std::scoped_lock lock(mpi_.mutex);
    auto& [kept, request] = mpi_.sendings.emplace_back(Session::Sending{message});
    if (mpi_.isend(&kept, sizeof kept, mpi_.bytes, to, kControlTag, mpi_.comm, &request) != 0) mpi_.sendings.pop_back();
  }

  std::optional<ControlMessage> receive() override {
    const std::scoped_lock lock(mpi_.mutex);
    forget_sent_messages();
    int has_come = 0;
    MpiLibrary::Status status{};
    if (mpi_.iprobe(mpi_.any_source, kControlTag, mpi_.comm, &has_come, &status) != 0 || has_come == 0) return {};
    ControlMessage message;
    if (mpi_.recv(&message, sizeof message, mpi_.bytes, mpi_.any_source, kControlTag, mpi_.comm, &status) != 0)
      return {};
    return message;
  }

  void sever() override { mpi_.is_severed = true; }

 private:
  void locked(const std::function<int()>& call) {
    const std::scoped_lock lock(mpi_.mutex);
    check_mpi(call(), "summing over the ranks");
  }

  void forget_sent_messages() {
    mpi_.sendings.remove_if([&](Session::Sending& sending) {
      int is_sent = 0;
      MpiLibrary::Status status{};
      return mpi_.test(&sending.request, &is_sent, &status) != 0 || is_sent != 0;
    });
  }

  Session& mpi_;
};

}  // namespace

std::optional<MpiLaunch> mpi_launch() {
  if (environment_value("WHELP_MPI") == "off") return std::nullopt;
  const bool has_mpirun = number_in("OMPI_COMM_WORLD_SIZE") > 0 || number_in("MPI_LOCALNRANKS") > 0;
  if (!has_mpirun && is_typed_into_slurm_shell()) return std::nullopt;
  // mpirun comes first, since it may run within a job of Slurm's. A job's only task is not taken for a rank.
  for (const MpiLaunch& launch : {MpiLaunch{number_in("OMPI_COMM_WORLD_RANK"), number_in("OMPI_COMM_WORLD_SIZE")},
                                  MpiLaunch{number_in("PMI_RANK"), number_in("PMI_SIZE"), true},
                                  MpiLaunch{number_in("SLURM_PROCID"), number_in("SLURM_STEP_NUM_TASKS")}}) {
    if (launch.rank < 0 || launch.rank >= launch.ranks) continue;
    return launch.ranks > 1 || number_in("OMPI_COMM_WORLD_SIZE") == 1 ? std::optional(launch) : std::nullopt;
  }
  return std::nullopt;
}

std::unique_ptr<Transport> join_through_mpi(const MpiLaunch& launch) {
  static Session session(launch);
  if (session.is_severed) fail("the ranks cannot train again after a run that failed: launch them anew");
  // A rank may be busy for any time between two runs, so its silence must not count until it is here.
  if (!session.has_parted) check_mpi(session.meet(false), "waiting for the other ranks");
  if (session.has_parted) fail("another rank has ended without joining this run: every rank must make the same calls");
  return std::make_unique<MpiTransport>(session);
}

}  // namespace whelp
