#!/bin/sh
# Runs as process 1 of new namespaces, and boots the host's systemd on a root file system in memory.
# usage: boot_systemd.sh WORK [DIRECTORY]...
# WORK shows as /work, and each DIRECTORY at its own path. The host's /usr is read-only.
set -eu
work=$1
shift
new=$work/root
mkdir "$new"
mount -t tmpfs -o mode=755 root "$new"
cd "$new"
mkdir -p dev etc/systemd/system proc run sys usr var/tmp tmp work host
chmod 1777 tmp var/tmp
ln -s usr/bin usr/sbin usr/lib usr/lib64 .
mount -o bind,ro /usr usr
mount -t tmpfs -o mode=755 local usr/local
mount --bind "$work" work
for directory; do
  mkdir -p ".$directory"
  mount --bind "$directory" ".$directory"
done
mount -t proc proc proc
mount -o bind,ro proc/sys proc/sys
mount -t sysfs -o ro sys sys
mount -t cgroup2 cgroup sys/fs/cgroup
mount -t tmpfs -o mode=755 dev dev
mkdir dev/pts dev/shm
for device in null zero full random urandom tty fuse; do
  cp -a "/dev/$device" dev/
  chmod 666 "dev/$device"
done
mount -t devpts -o newinstance,ptmxmode=666 pts dev/pts
ln -s pts/ptmx dev/ptmx
ln -s /proc/self/fd dev/fd
ln -s /proc/self/mounts etc/mtab
echo root:x:0:0::/:/bin/sh >etc/passwd
echo root:x:0: >etc/group
cp /etc/ld.so.cache /usr/lib/os-release etc/
mkdir -p etc/ssl/certs
cp /etc/ssl/certs/ca-certificates.crt etc/ssl/certs/
od -An -N16 -tx1 /dev/urandom | tr -d ' ' >etc/machine-id
pivot_root . host
umount -l /host
mount --make-rshared /
exec env -i container=test SYSTEMD_UNIT_PATH=/work/units:/etc/systemd/system \
  SYSTEMD_GENERATOR_PATH=/nowhere SYSTEMD_ENVIRONMENT_GENERATOR_PATH=/nowhere \
  setpriv --bounding-set -sys_boot,-sys_time,-sys_module,-sys_rawio,-syslog,-audit_control \
  /lib/systemd/systemd --system --unit=booted.target --log-target=null
