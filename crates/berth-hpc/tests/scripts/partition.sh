#!/bin/bash
# A server here, a worker in a second network namespace, and a link between them that is cut.
# shellcheck disable=SC2016 source-path=SCRIPTDIR
source "$(dirname "$0")/common.sh"

ip link set lo up
unshare --net sleep 1000 &
node=$!
await '[[ $(readlink /proc/$node/ns/net) != $(readlink /proc/$$/ns/net) ]]'
on_node() { nsenter --target "$node" --net "$@"; }
# A network of the server's that the node cannot reach. Its address is listed first.
ip link add campus type veth peer name campus-end
ip addr add 192.0.2.1/24 dev campus
ip link set campus up
ip link add near type veth peer name far netns "$node"
ip addr add 198.51.100.1/24 dev near
ip link set near up
on_node sh -ec 'ip link set lo up; ip addr add 198.51.100.2/24 dev far; ip link set far up'
# Packets for it leave the node and are never answered.
on_node sh -ec 'ip neigh add 198.51.100.9 lladdr 02:00:00:00:00:09 dev far; ip route add 192.0.2.0/24 via 198.51.100.9'
state() { berth worker info 1 | awk '/^state/ {print $2}'; }

case $1 in
addresses)
    env -u BERTH_LISTEN berth server start --detach | grep -q 'listening on 192.0.2.1:.*198.51.100.1:'
    on_node berth worker start --detach
    on_node berth submit --wait -- true
    ;;
short)
    berth server start --detach --listen 198.51.100.1
    on_node berth worker start --detach --topology core:2 --reconnect 40s
    berth submit --array 1-30 --shell 'echo a{task}; until [ -e go ]; do sleep 0.02; done; echo b{task}; echo {task} >> ran'
    await 'berth worker info 1 | grep -q "2 running, [1-9]"'
    ip link set near down
    touch go
    # Tasks end and new ones start during the cut, which lasts until both sides have noticed it.
    await '(($(lines ran) > 2)) && [[ $(state) == disconnected ]] && grep -q "lost the server" .berth/worker-*.log'
    berth why 1.3 | grep -q 'has fallen silent'
    ip link set near up
    berth job wait 1
    same "$(sort -n ran)" "$(seq 30)"
    same "$(berth log 1)" "$(seq 30 | sed 's/.*/a&\nb&/')"
    same "$(berth task list 1 | awk 'NR > 1 {print $3}' | sort -u)" 1
    ;;
long)
    berth server start --detach --listen 198.51.100.1
    on_node berth worker start --detach --topology core:2 --reconnect 5s
    # A task holds a lock for as long as any of its processes lives. First attempts ignore TERM.
    berth submit --array 1-2 --grace 1h --shell '
        exec 9> lock{task}; flock -n 9 || echo {task} >> twice
        echo >> begun; test {attempt} = 2 && exit; trap "" TERM; sleep 1000'
    await '(($(lines begun) == 2))'
    berth worker start --detach --topology core:2
    ip link set near down
    berth job wait 1
    same "$(lines twice) $(lines begun) $(state)" "0 4 lost"
    ;;
esac
echo passed
