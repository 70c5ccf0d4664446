#include "core/work_queue.h"

#include <atomic>
#include <future>
#include <numeric>
#include <vector>

#include "support/bad_input.h"

namespace whelp {
namespace {

TEST(WorkQueue, DoesAllInOrderBeforeItEnds) {
  std::vector<int> done;
  {
    WorkQueue queue(10);
    for (int i = 0; i < 500; ++i) queue.push([&, i] { done.push_back(i); }, i % 13);
  }
  std::vector<int> expected(500);
  std::iota(expected.begin(), expected.end(), 0);
  EXPECT_EQ(done, expected);
}

TEST(WorkQueue, LetsTheCallerGoOnWhileThereIsRoom) {
  std::promise<void> go;
  int done = 0;
  WorkQueue queue(10);
  queue.push([&] { go.get_future().wait(); }, 6);
  queue.push([&] { ++done; }, 4);
  queue.push([&] { ++done; });
  EXPECT_EQ(done, 0);
  go.set_value();
  queue.finish();
  EXPECT_EQ(done, 2);
}

TEST(WorkQueue, HoldsNoMoreThanItsLimit) {
  std::atomic<int> done = 0;
  WorkQueue queue(10);
  for (int pushed = 1; pushed <= 500; ++pushed) {
    queue.push([&] { ++done; }, 4);
    ASSERT_LE(pushed - done, 2);
  }
}

TEST(WorkQueue, DoesNothingAfterAFailureAndKeepsTellingOfIt) {
  std::promise<void> go;
  bool has_gone_on = false;
  WorkQueue queue(10);
  queue.push([&] {
    go.get_future().wait();
    throw Error("the disk is full");
  });
  queue.push([&] { has_gone_on = true; });
  EXPECT_NO_THROW(queue.check());
  go.set_value();
  EXPECT_TRUE(refuses<Error>([&] { queue.finish(); }, {"disk is full"}));
  EXPECT_TRUE(refuses<Error>([&] { queue.check(); }, {"disk is full"}));
  EXPECT_TRUE(refuses<Error>([&] { queue.push([] {}); }, {"disk is full"}));
  EXPECT_FALSE(has_gone_on);
}

}  // namespace
}  // namespace whelp
