#include "core/system.h"

#include <gtest/gtest.h>

#include "support/temp_folder.h"

namespace whelp {
namespace {

TEST(GroupLimits, AreTheTightestOnTheWayToTheGroup) {
  const TempFolder root;
  EXPECT_EQ(group_limits(root.path()).free_bytes, GroupLimits{}.free_bytes);
  root.write("proc/self/cgroup", "0::/job/step\n");
  root.write("sys/fs/cgroup/job/memory.max", "5000\n");
  root.write("sys/fs/cgroup/job/memory.stat", "anon 1000\nfile 3000\n");
  root.write("sys/fs/cgroup/job/cpu.max", "max 100000\n");
  root.write("sys/fs/cgroup/job/step/memory.max", "max\n");
  root.write("sys/fs/cgroup/job/step/cpu.max", "250000 100000\n");
  root.write("sys/fs/cgroup/other/memory.max", "1\n");
  EXPECT_EQ(group_limits(root.path()).free_bytes, 4000);
  EXPECT_EQ(group_limits(root.path()).cores, 3);
}

TEST(GroupLimits, AreFoundInAContainerOfTheOlderInterface) {
  const TempFolder root;
  root.write("proc/self/cgroup", "4:memory:/docker/1\n3:cpuset:/other\n2:cpu,cpuacct:/docker/1\n0::/\n");
  root.write("sys/fs/cgroup/memory/memory.limit_in_bytes", "5000\n");
  root.write("sys/fs/cgroup/memory/memory.stat", "rss 1\ntotal_rss 2000\n");
  root.write("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
  root.write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n");
  EXPECT_EQ(group_limits(root.path()).free_bytes, 3000);
  EXPECT_EQ(group_limits(root.path()).cores, GroupLimits{}.cores);
  root.write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "200000\n");
  EXPECT_EQ(group_limits(root.path()).cores, 2);
}

}  // namespace
}  // namespace whelp
