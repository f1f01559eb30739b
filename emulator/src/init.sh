#!/bin/busybox sh
# shellcheck shell=dash
# Process 1 of the emulated host. When it ends, the kernel panics and QEMU exits.
set -e
/bin/busybox --install -s /bin
mkdir -p /dev /new /shm
mount -t devtmpfs dev /dev
for module in /modules/*; do
  # One of them is a driver for hardware that is not there, which kvm-amd needs only for its symbols.
  insmod "$module" || true
done

# Reads are cached while a file is open, and writes go straight through. Before Linux 6.4 nothing is cached.
share=trans=virtio,version=9p2000.L,msize=512000
mount -t 9p -o $share,cache=readahead root /new || mount -t 9p -o $share root /new
[ ! -d /new/dev/shm ] || mount -o bind /new/dev/shm /shm
mount -t proc proc /new/proc
mount -t sysfs sys /new/sys
mount -t debugfs debug /new/sys/kernel/debug
mount -t cgroup2 cgroup /new/sys/fs/cgroup
mount -t devtmpfs dev /new/dev
mkdir /dev/pts /dev/shm /dev/bellows
mount -t devpts pts /new/dev/pts
mount -o bind /shm /new/dev/shm
ln -s /proc/self/fd /dev/fd
ln -s fd/0 /dev/stdin
ln -s fd/1 /dev/stdout
ln -s fd/2 /dev/stderr
ip link set lo up

until [ -e /dev/vport0p1 ] || [ -e /dev/vport1p1 ]; do usleep 10000; done
# Linux refuses user namespaces to a process whose root is not that of its mounts, and passt needs one.
cd /new
mount -o move . /
chroot . "$(cat /relay)" emulated-relay /dev/vport?p1
exit
