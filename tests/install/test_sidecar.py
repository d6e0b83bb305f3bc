"""From a container of its own, the server's cgroup is reached through the server's root."""

from stallscope.observe.cgroup_mounts import CgroupMounts

OURS = "1 0 0:1 / /sys/fs/cgroup ro - cgroup2 cgroup2 rw\n"
# The kernel gives both the mount's root and the path as seen from the reader's cgroup namespace.
THEIRS = "1 0 0:1 /../server /sys/fs/cgroup ro - cgroup2 cgroup2 rw\n"


def test_a_siblings_cgroup_is_not_taken_for_our_own():
    assert CgroupMounts(OURS).cgroups_of("0::/../server\n").cpu == ()


def test_it_is_found_in_the_servers_mounts_without_its_ancestors():
    member = CgroupMounts(THEIRS, within="/proc/7/root").cgroups_of("0::/../server/engine\n")
    assert [cgroup.directory for cgroup in member.cpu] == [
        "/proc/7/root/sys/fs/cgroup/engine",
        "/proc/7/root/sys/fs/cgroup",
    ]
