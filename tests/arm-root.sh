#!/usr/bin/env bash
# Unpacks Debian's AArch64 Python into build/arm64, for qemu-user. It installs nothing.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)/build/arm64
grep -qs cortex-a76 "$root/python" && exit
mkdir -p "$root/apt/lists/partial"
cd "$root/apt"
apt=(apt-get -qq -oAPT::Architecture=arm64 -oAPT::Architectures=arm64 -oAPT::Sandbox::User="$(id -un)"
  -oDir::State::Lists="$PWD/lists" -oDir::Cache="$PWD" -oDir::State::status=/dev/null)
"${apt[@]}" update
"${apt[@]}" install -y --download-only --no-install-recommends -oDebug::NoLocking=1 \
  -oDir::Cache::archives="$PWD" python3 libstdc++6
for package in *.deb; do dpkg -x "$package" "$root"; done
cd "$root" && rm -r apt
# It names itself as the interpreter, so that the processes it starts are emulated too.
cat >python <<SCRIPT
#!/bin/sh
export PYTHONHOME="$root/usr" PYTHONNOUSERSITE=1
exec qemu-aarch64 -cpu cortex-a76 -L "$root" -0 "$root/python" "$root/usr/bin/python3" "\$@"
SCRIPT
test -e lib || ln -s usr/lib lib
chmod +x python
