#include "base/cpu_quota.hpp"

#include "support/support.hpp"

namespace mstore::test {
namespace {

/// A process's folder of /proc, and its cgroups, as plain files.
class CpuQuota : public Scratch {
 protected:
  void put(const std::string& name, std::string_view text) const {
    fs::create_directories((directory / name).parent_path());
    write_file(directory / name, text);
  }
  void mount(const std::string& root, const std::string& point, const std::string& kind) {
    mounts_ += cat("35 24 0:30 ", root, " ", directory.string(), "/", point, " rw shared:9 - ", kind, "\n");
    put("mountinfo", mounts_);
  }
  unsigned quota() const { return cpu_quota(directory).value_or(0); }

 private:
  std::string mounts_ = "24 1 8:1 / / rw - ext4 /dev/sda1 rw\n";
};

TEST_F(CpuQuota, IsTheTightestOfNestedGroupsRoundedUp) {
  put("cgroup", "0::/pods/a:b/job\n");
  mount("/", "with\\040space", "cgroup2 cgroup2 rw");
  put("with space/pods/a:b/job/cpu.max", "max 100000\n");
  put("with space/pods/other/cpu.max", "100000 100000\n");
  EXPECT_EQ(quota(), 0U);
  put("with space/pods/a:b/job/cpu.max", "400000 50000\n");
  EXPECT_EQ(quota(), 8U);
  put("with space/pods/cpu.max", "250000 100000\n");
  EXPECT_EQ(quota(), 3U);
  put("with space/cpu.max", "1000 100000\n");
  EXPECT_EQ(quota(), 1U);
}

TEST_F(CpuQuota, ComesFromTheCpuControllerOfVersionOne) {
  put("cgroup", "5:cpuset:/elsewhere\n4:cpu,cpuacct:/docker/abc/job\n0::/\n");
  mount("/", "unified", "cgroup2 cgroup2 rw");
  mount("/docker/abc", "cpuset", "cgroup cgroup rw,cpuset");
  mount("/docker/abc", "cpu", "cgroup cgroup rw,cpu,cpuacct");
  for (const std::string folder : {"cpuset", "cpu", "cpu/job"})
    put(folder + "/cpu.cfs_period_us", "100000\n");
  put("cpuset/cpu.cfs_quota_us", "100000\n");
  put("cpu/job/cpu.cfs_quota_us", "-1\n");
  EXPECT_EQ(quota(), 0U);
  put("cpu/cpu.cfs_quota_us", "600000\n");
  EXPECT_EQ(quota(), 6U);
  put("cpu/job/cpu.cfs_quota_us", "200000\n");
  EXPECT_EQ(quota(), 2U);
}

TEST_F(CpuQuota, IgnoresGroupsThatAreNotAboveTheProcess) {
  EXPECT_EQ(quota(), 0U);
  put("tree/cpu.max", "100000 100000\n");
  put("cgroup", "0::/../sibling\n");
  mount("/job", "tree", "cgroup2 cgroup2 rw");
  EXPECT_EQ(quota(), 0U);
  put("cgroup", "0::/job2\n");
  EXPECT_EQ(quota(), 0U);
  put("cgroup", "0::/job\n");
  EXPECT_EQ(quota(), 1U);
  put("tree/cpu.max", "100000 0\n");
  EXPECT_EQ(quota(), 0U);
  put("tree/cpu.max", "100000 100000\n");
  put("cgroup", "0::/../sibling\n");
  mount("/", "tree", "cgroup2 cgroup2 rw");
  EXPECT_EQ(quota(), 0U);
}

}  // namespace
}  // namespace mstore::test
