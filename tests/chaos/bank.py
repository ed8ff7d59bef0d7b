"""Spots that pay each other, in two versions. The chaos run and the simulation share them."""

import json

import attrs

from tickwright.actors import Spot

WALLETS = [f"wallet-{number}" for number in range(4)]
QUEUE = "payments"
OPENING = 1000


@attrs.define
class Wallet(Spot):
    balance: int = OPENING
    paid: dict[str, int] = attrs.Factory(dict)  # how often, by wallet
    received: dict[str, int] = attrs.Factory(dict)  # the number of the last payment
    out_of_order: int = 0

    def add(self, amount):
        self.balance += amount
        return self.balance

    def on_message(self, message):
        match message:
            case ["pay", to, amount, hops]:
                self.pay(to, amount, hops)
            case ["credit", sender, number, amount, hops]:
                self.add(amount)
                self.out_of_order += number <= self.received.get(sender, 0)
                self.received[sender] = number
                if hops:
                    self.pay(WALLETS[(number + amount) % len(WALLETS)], amount + 1, hops - 1)
        return self.add(0), self.paid, self.received, self.out_of_order

    def pay(self, to, amount, hops):
        amount += self.context.epoch % 5  # so a turn that runs again after a crash pays another
        self.add(-amount)
        number = self.paid[to] = self.paid.get(to, 0) + 1
        self.context.send(to, ["credit", self.id, number, amount, hops], start=Wallet())
        self.context.publish(QUEUE, f"{self.id}>{to}", number)


@attrs.define
class NewWallet(Wallet):
    spot_type = "Wallet"
    spot_version = 2
    cents: int = 100 * OPENING

    @classmethod
    def migrate(cls, fields, version):
        return fields | {"balance": 0, "cents": 100 * fields["balance"]}

    def add(self, amount):
        self.cents += 100 * amount
        return self.cents // 100


def pay(system, number, attempt):
    sender, to = WALLETS[number % len(WALLETS)], WALLETS[number // 3 % len(WALLETS)]
    attempt(system.spots.tell, sender, ["pay", to, number % 17, number % 3], start=Wallet())


def accounts(system, timeout):
    return [system.spots.ask(id, None, start=Wallet(), timeout=timeout) for id in WALLETS]


def is_settled(system, timeout):
    found = dict(zip(WALLETS, accounts(system, timeout), strict=True))
    pairs = [(id, to, count) for id, (_, paid, *_) in found.items() for to, count in paid.items()]
    published = getattr(system.backlog.stats().get(QUEUE), "depth", 0)
    is_published = published >= sum(count for *_, count in pairs)
    return is_published and all(found[to][2].get(id, 0) >= count for id, to, count in pairs)


def take_stock(system, log, timeout):
    for id, (balance, paid, _, out_of_order) in zip(
        WALLETS, accounts(system, timeout), strict=True
    ):
        log("wallet", id, balance - OPENING, paid, out_of_order)
    while batch := system.backlog.claim(QUEUE):
        log("payments", batch.key, [task.payload for task in batch])
        system.backlog.ack(batch)


def note_set_aside(key, letter, log):
    if key not in WALLETS:
        log("set aside", key, letter)
    elif (message := json.loads(letter)[3]) and message[0] == "credit":
        log("credit set aside", message[3])
