#pragma once

#include <array>
#include <cstdint>
#include <string>

namespace whelp {

/// The little of MPI that whelp uses, from a library with the binary interface of Open MPI or of MPICH.
struct MpiLibrary {
  /// A pointer in Open MPI and an int in MPICH. Either travels in one register, and lies at the start of this.
  using Handle = intptr_t;
  /// Larger than that of either.
  using Status = std::array<int64_t, 8>;

  static constexpr int kThreadSerialized = 2;

  /// Throws the loader's reason.
  explicit MpiLibrary(const std::string& file);

  // The constants start as MPICH's.
  Handle world = 0x44000000;
  Handle bytes = 0x4c00010d;
  Handle floats = 0x4c00040a;
  Handle doubles = 0x4c00080b;
  Handle sum = 0x58000003;
  Handle errors_return = 0x54000001;
  intptr_t in_place = -1;
  int any_source = -2;

  int (*initialized)(int* flag) = nullptr;
  int (*init_thread)(int* argc, char*** argv, int required, int* provided) = nullptr;
  int (*query_thread)(int* provided) = nullptr;
  int (*finalized)(int* flag) = nullptr;
  int (*finalize)() = nullptr;
  int (*comm_dup)(Handle comm, Handle* copy) = nullptr;
  int (*comm_set_errhandler)(Handle comm, Handle handler) = nullptr;
  int (*comm_rank)(Handle comm, int* rank) = nullptr;
  int (*comm_size)(Handle comm, int* size) = nullptr;
  int (*iallreduce)(intptr_t from, void* to, int count, Handle type, Handle op, Handle comm, Handle* request) = nullptr;
  int (*isend)(const void* from, int count, Handle type, int rank, int tag, Handle comm, Handle* request) = nullptr;
  int (*iprobe)(int rank, int tag, Handle comm, int* flag, Status* status) = nullptr;
  int (*recv)(void* to, int count, Handle type, int rank, int tag, Handle comm, Status* status) = nullptr;
  int (*test)(Handle* request, int* flag, Status* status) = nullptr;
};

}  // namespace whelp
