#!/bin/sh
# Installs redis-server with the system's package manager, or says how to.
command -v redis-server >/dev/null && exit 0

if command -v apt-get >/dev/null; then
    install="apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -y -qq redis-server"
elif command -v dnf >/dev/null; then install="dnf install -y redis"
elif command -v apk >/dev/null; then install="apk add redis"
elif command -v pacman >/dev/null; then install="pacman -S --noconfirm valkey"
elif command -v brew >/dev/null; then brew install redis; exit
else
    echo "The tests need Redis 7.0 or later: put redis-server on the PATH." >&2
    exit 1
fi

echo "Installing redis-server, which the tests start on loopback ports of their own."
if [ "$(id -u)" = 0 ]; then sh -c "$install"; else sudo -n sh -c "$install"; fi >/dev/null && exit 0
echo "The tests need redis-server. Install it with: sudo sh -c '$install'" >&2
exit 1
