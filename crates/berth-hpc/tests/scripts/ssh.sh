#!/bin/bash
# `--hosts` against a real sshd, which is the first argument. Needs root.
# shellcheck disable=SC2016 source-path=SCRIPTDIR
source "$(dirname "$0")/common.sh"

# What sshd asks of a system, only in this mount namespace.
mount -t tmpfs tmpfs /run
mkdir /run/sshd bin
printf 'root:x:0:0::%s:/bin/sh\nsshd:x:99:99::/run/sshd:/bin/false\n' "$PWD" >passwd
mount --bind passwd /etc/passwd
ssh-keygen -q -N '' -t ed25519 -f key
"$1" -f /dev/null -h "$PWD/key" -E sshd.log -o ListenAddress=127.0.0.1:2222 -o ListenAddress=127.0.0.2:2222 \
    -o AuthorizedKeysFile="$PWD/key.pub" -o StrictModes=no -o PidFile=none -o UsePAM=no
printf 'Host n1\nHostName 127.0.0.1\nHost n2\nHostName 127.0.0.2\nHost dead\nHostName 127.0.0.3\nHost *\nPort 2222
IdentityFile %s\nStrictHostKeyChecking no\nUserKnownHostsFile /dev/null\nLogLevel ERROR\n' "$PWD/key" >config
printf '#!/bin/sh\nexec %s -F %s "$@"\n' "$(command -v ssh)" "$PWD/config" >bin/ssh
chmod +x bin/ssh
PATH=$PWD/bin:$PATH
await 'ssh n1 true'

# Each worker has one core, so these tasks can meet only on two. The folder's name tests the quoting.
meet='echo >> begun; until [ $(wc -l < begun) -ge 2 ]; do sleep 0.05; done'
same "$(berth run --dir "it's \$here" --hosts 'n[1-2]' --topology 'core:1 pu:1' --keep-order --array 1-4 --shell "$meet; echo {task}")" "$(seq 4)"
same "$(berth run --hosts dead,n1 -- echo fine)" fine
status=0; berth run --hosts dead -- true || status=$?
same $status 3
status=0; berth run --hosts n1 --lifetime 1h --time-request 2h -- true || status=$?
same $status 4

# A killed run leaves nothing on its hosts, long before their lease would end, and can be resumed.
job=(berth run --dir state --hosts 'n1,n2' --reconnect 1h --topology core:1 --array 1-2 --shell '[ -e go ] && exit; echo $$ >> pids; sleep 1000')
"${job[@]}" &
await '(($(lines pids) == 2))'
kill -KILL $!
await '! kill -0 "$(head -n 1 pids)" && ! kill -0 "$(tail -n 1 pids)"' 2>/dev/null
touch go
"${job[@]}"
echo passed
