"""`make partitions`, as root: the chaos test with each node in a network namespace of its own.

A partition drops packets in silence, so both ends must time out. All of it runs in a new namespace
that has no way out. The store listens on that one's loopback, to which the nodes' links lead.
"""

import subprocess
import time

from . import faults, run
from .common import LEASE

STORE = "10.77.0.1"
RULES = f"""
table ip chaos {{
    set deaf {{ type ifname; }}
    set mute {{ type ifname; }}
    chain arriving {{ type filter hook prerouting priority -300; iifname @mute drop; }}
    chain leaving {{ type filter hook postrouting priority 0; oifname @deaf drop; }}
    chain to_store {{ type nat hook prerouting priority -100; ip daddr {STORE} dnat to 127.0.0.1; }}
    chain as_local {{ type nat hook input priority 100; iifname "link-*" snat to 127.0.0.1; }}
}}
"""


def call(line, input=None):
    subprocess.run(line.split(), input=input, text=True, check=True, stdout=subprocess.DEVNULL)


def build_network():
    """In the namespaces that `unshare --net --mount` has made."""
    links = subprocess.check_output(["ip", "-o", "link", "show", "up"], text=True)
    assert not links, "run this under unshare, as `make partitions` does"
    call("mount -t tmpfs chaos /run")
    call("ip link set lo up")
    call("sysctl -w net.ipv4.conf.all.route_localnet=1")
    call("nft -f -", RULES)
    for number, name in enumerate("abc", 2):
        call(f"ip netns add {name}")
        call(f"ip link add name link-{name} type veth peer name eth0 netns {name}")
        call(f"ip address add {STORE} peer 10.77.0.{number} dev link-{name}")
        call(f"ip link set link-{name} up")
        call(f"ip -n {name} address add 10.77.0.{number} peer {STORE} dev eth0")
        call(f"ip -n {name} link set eth0 up")


class World(run.World):
    def command_for(self, module, *args):
        words = super().command_for(module, *args)
        if module != "node":
            return words
        far = self.bare_store.replace("127.0.0.1", STORE) + "?timeout=1"
        return ["ip", "netns", "exec", args[0], *(far if it == self.store else it for it in words)]


def _partition(name, sets, *, of_all=False):
    def fault(world):
        names = list(world.nodes) if of_all else [world.pick()[0]]
        # Cut off within a transaction, a node holds its locks until PostgreSQL gives up on it.
        world.hit += ["store"] * (of_all or world.kind == "postgres")
        links = ",".join(f'"link-{it}"' for it in names)
        call("nft -f -", "".join(f"add element ip chaos {it} {{ {links} }}\n" for it in sets))
        time.sleep(world.random.choice([0.5, LEASE + 1, 4 * LEASE]))
        fired = world.wait(lambda: world.has_logged("outage"))
        call("nft -f -", "".join(f"flush set ip chaos {it}\n" for it in sets))
        world.wait(lambda: len(world.client.nodes.list()) >= len(world.nodes))
        return fired

    fault.__name__ = name
    return fault


PLAN = [
    _partition("cut_off", ["deaf", "mute"]),
    _partition("replies_lost", ["deaf"]),
    _partition("requests_lost", ["mute"]),
    _partition("all_cut_off", ["deaf", "mute"], of_all=True),
    faults.kill,
    faults.rolling_restart,
]

if __name__ == "__main__":
    build_network()
    run.main(["redis", "postgres"], world_type=World, only=PLAN)
