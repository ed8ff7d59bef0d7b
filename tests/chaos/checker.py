"""Judges a chaos run or a simulation from its log alone. It imports nothing of the product."""

import itertools
import json
import statistics
from collections import Counter, defaultdict

SLACK = 1.0  # seconds between a turn or a handler and the write that records it, under load

JOB_LIMITS = {"rate": (6, 0.5), "tenant_rate": (3, 0.5), "running": 3, "tenant_running": 2}
LATENCY = 0.25  # seconds from a claim in the store to its handler's start


class Run:
    def __init__(self, records):
        self.events, self.violations = defaultdict(list), defaultdict(list)
        for at, pid, what, *details in records:
            self.events[what].append((at, pid, *details))
        self.faults = [(began, at, hit) for at, _, _, began, _, hit in self.events["fault"] if hit]
        self.rewinds = [(began, at) for at, _, began in self.events["rewound"]]

    def forgot(self, at):
        """Whether what was confirmed then may be missing on a standby that was promoted."""
        return any(began <= at <= ended for began, ended in self.rewinds)

    def outcome(self, logged, at):
        return "unknown" if self.forgot(at) else logged

    def require(self, holds, rule, *case):
        if not holds:
            self.violations[rule].append(case)

    def struck(self, pid, at, until=None):
        """Whether a fault hit that process, or the store, about then or in that span."""
        return any(
            began - SLACK <= (until or at) and at <= ended + SLACK and {pid, "store"} & {*hit}
            for began, ended, hit in self.faults
        )


def check_work(run):
    events, submitted = run.events, {}
    for at, _, outcome, start, stop, due in events["timers"]:
        submitted |= {f"t{n}": (run.outcome(outcome, at), due) for n in range(start, stop)}
    for at, _, outcome, name, due in events["submitted"]:
        submitted[name] = run.outcome(outcome, at), due
    runs, by_key = defaultdict(list), defaultdict(list)
    for at, pid, key, name, fence, began in events["ran"]:
        run.require(name in submitted, "nothing runs unsubmitted", name)
        run.require(began >= submitted.get(name, (0, 0))[1], "nothing runs early", name)
        runs[name].append((fence, at, pid))
        by_key[key].append((began, fence, pid, name))

    cancelled = {name for _, _, _, went, name in events["cancelled"] if went}
    excused = cancelled | {
        name for _, _, outcome, _, name in events["cancelled"] if outcome != "ok"
    }
    excused |= {old for _, _, old, new in events["replaced"] if new in runs}
    dead = {key for _, _, key, _ in events["dead"]}
    for name, (outcome, _) in submitted.items():
        run.require(
            outcome != "ok" or name in runs or name in excused or name in dead,
            "confirmed work ends",
            name,
        )
    for name in cancelled:
        run.require(name not in runs, "cancelled work doesn't run", name)
    for key in dead:
        run.require(key.startswith(("poison", "damaged")), "only the guilty are dead letters", key)
    for name, some in runs.items():
        for _, at, pid in sorted(some)[:-1]:
            run.require(run.struck(pid, at), "every repeat has a fault", name, at)

    for key, some in by_key.items():
        holders, highest = {}, 0
        for began, fence, pid, _ in sorted(some):
            run.require(holders.setdefault(fence, pid) == pid, "a fence has one holder", key, fence)
            run.require(fence >= highest or run.struck(pid, began), "fences rise", key, fence)
            highest = max(highest, fence)
        if key.startswith("order"):
            firsts = [int(name[1:]) for name in dict.fromkeys(name for *_, name in some)]
            run.require(firsts == sorted(firsts), "a key keeps its order", key)
    timers = sum(
        stop - start for _, _, outcome, start, stop, _ in events["timers"] if outcome == "ok"
    )
    check_stops(run)
    for _, _, published in events["relayed in all"]:
        relayed = sum(name.startswith("x") for name in runs)
        run.require(published == relayed, "an outbox's call takes effect once", published, relayed)
    repeats = sum(len(some) - 1 for some in runs.values())
    return {"tasks": len(runs), "timers": timers, "repeats": repeats}


def check_jobs(run):
    events = run.events
    states = {number: (state, result) for _, _, number, state, result in events["job state"]}
    cancels = {number: (outcome, went) for _, _, outcome, went, number in events["job cancelled"]}
    run.require(len(states) == len(events["job state"]), "a job ends once")
    for _, _, outcome, number, kind in events["job"]:
        ends = [("dead", None) if kind == "hopeless" else ("done", f"j{number}")]
        cancelled, went = cancels.get(number, ("ok", False))
        ends = [("cancelled", None)] if went else ends + [("cancelled", None)] * (cancelled != "ok")
        run.require(
            states.get(number) in ends + [None] * (outcome != "ok"),
            "a job ends as it should",
            number,
            states.get(number),
        )

    # What a struck process does late, or after its lease, no limit can answer for.
    began = [event for event in events["job began"] if not run.struck(event[1], event[0])]
    ended = {(key, fence, tenant): at for at, _, tenant, key, fence in events["job ended"]}
    for tenant in {None, *(event[2] for event in began)}:
        its, prefix = (
            [event for event in began if tenant in (None, event[2])],
            "tenant_" * bool(tenant),
        )
        (tasks, seconds), recent, running = JOB_LIMITS[f"{prefix}rate"], [], []
        for at, pid, its_tenant, key, fence, size in its:
            recent = [each for each in recent if each > at - seconds + LATENCY] + [at] * size
            run.require(len(recent) <= tasks, "a rate holds", tenant, at)
            end = ended.get((key, fence, its_tenant), at)
            running = [each for each in running if each > at] + [end] * (
                not run.struck(pid, at, end)
            )
            run.require(
                len(running) <= JOB_LIMITS[f"{prefix}running"], "a running limit holds", tenant, at
            )
    for paused_at, _, tenant in events["paused"]:
        until = min(at for at, _, _ in events["resuming"] if at >= paused_at)
        for at, _, its_tenant, *_ in began:
            run.require(
                not paused_at < at < until or tenant not in (None, its_tenant), "a pause holds", at
            )
    return {"jobs": len(states)}


def check_calls(run):
    events = run.events
    for _, _, number, state, result in events["call state"]:
        run.require((state, result) == ("done", 2 * number), "a call ends with its result", number)
    stored = Counter(number for _, _, kind, _, number in events["call stored"] if kind == "double")
    run.require(set(stored.values()) <= {1}, "an id adds one task", stored.most_common(1))
    for _, _, kind, state, _ in events["call stored"]:
        run.require(state == "done", "a call ends with its result", kind, state)
    runs = defaultdict(list)
    for at, pid, number in events["doubled"]:
        runs[number].append((at, pid))
    for number, some in runs.items():
        unexcused = sum(not run.struck(pid, at) for at, pid in some)
        run.require(unexcused <= 1, "every repeat has a fault", "double", number)

    confirmed = {number for _, _, outcome, number in events["sync enqueued"] if outcome == "ok"}
    last_began = {group: at for at, _, group, _ in events["sync began"]}
    for at, _, group, number in events["syncing"]:
        follows = number not in confirmed or last_began.get(group, 0) >= at
        run.require(follows, "a run begins after each unique call", number)
    ended = {(pid, id): at for at, pid, _, id in events["sync ended"]}
    for group in last_began:
        its = [(at, pid, id) for at, pid, of, id in events["sync began"] if of == group]
        for (at, pid, id), (next_at, next_pid, _) in itertools.pairwise(its):
            is_apart = ended.get((pid, id), at) <= next_at or (pid, id) == (next_pid, _)
            is_excused = run.struck(pid, at, next_at) or run.struck(next_pid, next_at)
            run.require(is_apart or is_excused, "unique tasks run one at a time", group, at)
    for _, _, pids in events["children left"]:
        run.require(not pids, "no child outlives its node", pids)
    return {"calls": len(events["call stored"])}


def check_flows(run):
    events, stored = run.events, {}
    for at, _, number, name, result in events["step stored"]:
        _, first = stored.setdefault((number, name), (at, result))
        run.require(result == first, "a stored step never runs again", number, name)
    for at, pid, number, name in events["step began"]:
        is_early = at <= stored.get((number, name), (at, None))[0]
        run.require(is_early or run.struck(pid, at), "a stored step never runs again", number, name)
    for _, _, number, state, result in events["flow state"]:
        run.require(state == "done", "every workflow ends", number, state)
        items, parts = result or ([0, 1, "no more"], [number, number + 1, number + 2])
        run.require(items == [0, 1, "no more"], "no signal is lost or doubled", number, items)
        run.require(parts == [number + n for n in range(3)], "a gather keeps its order", number)
        if state == "done":
            last = "refund" if number % 2 else "ship"
            run.require((number, last) in stored, "every workflow ends", number, last)
    for _, _, published in events["flows published"]:
        run.require(published <= 4 * len(events["flow state"]), "each child starts once", published)
    unexcused = Counter((n, i) for at, pid, n, i in events["part ran"] if not run.struck(pid, at))
    run.require(set(unexcused.values()) <= {1}, "each child starts once", unexcused.most_common(1))
    return {"workflows": len(events["flow state"]), "steps": len(stored)}


def check_stops(run):
    named = {pid: " ".join(names) for _, pid, names in run.events["cut short"]}
    for _, pid, name, attempt, by_a_stop in run.events["called off"]:
        run.require(not by_a_stop or attempt == 1, "a graceful stop spends no attempt", name)
        # A worker whose last write outlasts the stop is named in place of its ended jobs.
        is_named = any(words in named.get(pid, "") for words in (name, "starting or stopping"))
        run.require(not by_a_stop or is_named, "a stop names its job", name)


def check_ticks(run):
    events, ticks = run.events, defaultdict(list)
    for at, pid, room, epoch, *indices in events["tick"]:
        ticks[room].append((epoch, at, pid, *indices))
    for _, _, room, _ in events["last turn"]:
        last = ticks[room] and ticks[room][-1][1]
        run.require(last and last > events["drained"][0][0] - 5, "spots tick at the end", room)
    # A standby that lags gives out epochs and ticks again that the primary had given out.
    for room, some in () if run.rewinds else ticks.items():
        owners, highest, stale = {}, 0, Counter()
        for epoch, _, pid, *_ in some:
            run.require(owners.setdefault(epoch, pid) == pid, "an epoch has one owner", room, epoch)
            stale[epoch] += epoch < highest
            highest = max(highest, epoch)
        for epoch, count in stale.items():  # one turn may have been admitted before a pause
            run.require(count <= 1, "epochs rise", room, epoch)
        for before, after in itertools.pairwise(sorted(some)):
            (
                (epoch, at, pid, index, slot, _),
                (next_epoch, next_at, _, next_index, next_slot, skipped),
            ) = (
                before,
                after,
            )
            if next_index == index + 1 and next_slot == slot + 1 + skipped:
                continue
            back = (
                next_index <= index and next_epoch > epoch and run.struck(pid, at, max(at, next_at))
            )
            run.require(back, "indices are unbroken", room, before, after)
    return {"ticks": len(events["tick"])}


def turns_that_count(run):
    """By room and in order: each turn's name, and the number that it heard."""
    turns = {name: (number, before) for _, _, _, number, name, before in run.events["heard"]}
    lines = {}
    for _, _, room, name in run.events["last turn"]:
        line = []
        while name:
            line.append((name, turns[name][0]))
            name = turns[name][1]
        lines[room] = dict(reversed(line))
    return lines


def check_what_spots_said(run):
    events, lines = run.events, turns_that_count(run)
    for what, rule in (("answered", "no answer"), ("broadcast", "no broadcast")):
        for at, _, room, turn in events[what]:
            run.require(turn in lines[room] or run.forgot(at), f"{rule} is taken back", room, at)
    return {"answers": len(events["answered"]), "broadcasts": len(events["broadcast"])}


def check_mail(run):
    events = run.events
    # A letter that was running at several deaths can't be told from a deadly one.
    heard = Counter((room, number) for _, _, room, number, *_ in events["heard"])
    aside = [
        (room, json.loads(letter)[-1])
        for _, _, room, letter in events["set aside"]
        if "poison" not in letter
    ]
    run.require(all(heard[each] >= 2 for each in aside), "no other letter is set aside", aside)
    for room, line in turns_that_count(run).items():
        numbers = list(line.values())
        told = {
            number: run.outcome(outcome, at)
            for at, _, outcome, to, number in events["told"]
            if to == room and (room, number) not in aside
        }
        sure = [number for number in numbers if told.get(number) == "ok"]
        run.require(
            sure == [n for n in told if told[n] == "ok"], "mail arrives once, in order", room
        )
        known = set(numbers) & told.keys()
        run.require(len(known) == len(numbers), "no mail is made up or doubled", room)
    poisoned = Counter(room for _, _, room in events["poisoned"])
    set_aside = Counter(room for _, _, room, letter in events["set aside"] if "poison" in letter)
    run.require(set_aside == poisoned, "a deadly letter is set aside", poisoned, set_aside)
    deaths = len(events["deadly letter"])
    run.require(deaths <= 4 * poisoned.total(), "a letter kills four nodes at most", deaths)
    return {"messages": len(events["told"])}


def check_payments(run):
    events, published = run.events, defaultdict(list)
    for _, _, key, numbers in events["payments"]:
        published[key] += numbers
    made = {
        f"{id}>{to}": list(range(1, count + 1))
        for _, _, id, _, paid, _ in events["wallet"]
        for to, count in paid.items()
    }
    gains = [event[3] for event in events["wallet"]]
    aside = [amount for _, _, amount in events["credit set aside"]]  # as it ran at four deaths
    run.require(sum(gains + aside) == 0, "the sum never changes", gains, aside)
    run.require(not any(event[5] for event in events["wallet"]), "payments keep their order")
    run.require(published == made, "a spot publishes once, in order", dict(published), made)
    return {"payments": sum(map(len, made.values()))}


def check_talks(run):
    logs, answers = {id: items for _, _, id, items in run.events["talk"]}, {}
    for id, items in logs.items():
        said, echoes = (Counter(n for word, n in items if word == it) for it in ("said", "echo"))
        run.require(set(said.values()) <= {1}, "a message id counts once", id, said.most_common(1))
        run.require(echoes == said, "a task's reply comes once", id, echoes - said, said - echoes)
    for _, _, id, number, (index, epoch) in run.events["talk answered"] if logs else ():
        first = answers.setdefault(number, (index, epoch))
        run.require(first == (index, epoch), "a repeat gets the first answer", id, number)
        item = [list(each) for each in logs[id][index : index + 1]]
        run.require(item == [["said", number]], "a log keeps what was answered", id, number)
    return {"log items": sum(map(len, logs.values()))}


def check_rows_and_files(run):
    events = run.events
    rows = {id for _, _, start, stop in events["rows"] for id in range(start, stop)}
    left, announced, refreshed = (
        {e[2] for e in events[what]} for what in ("row left", "announced", "refreshed")
    )
    for id in refreshed | {id for id in rows if id % 10 == 0}:
        run.require(id in left, "no live row is expired", id)
    for id in announced ^ (rows - left):
        run.require(False, "exactly the removed rows are announced", id)
    captured = {name for _, _, name in events["captured"]}
    for _, _, name in events["file"]:
        run.require(name in captured, "every file is captured", name)
    return {"rows expired": len(rows - left), "files": len(captured)}


def check_declarations_and_watches(run):
    for _, _, listed, found in run.events["declared"]:
        run.require(sorted(listed) == sorted(found), "a group has the declared timers", found)
    last = {}
    for _, _, room, count in run.events["watched"]:  # None stands for a gap
        before, last[room] = last.get(room), count
        run.require(None in (before, count) or count == before + 1, "a watch tells of gaps", count)
    return {"declarations": len(run.events["declared"])}


def check_cluster(run):
    """What both the chaos run and the simulation must hold to."""
    events = run.events
    for _, pid, fullest, running, restarts, *_ in events["sample"]:
        run.require(fullest <= 1 and running <= 8, "bounds hold", pid)
        run.require(restarts == 0, "no fault crashes an actor", pid)
    run.require(events["drained"][0][2], "everything drains")
    run.require(not events["error"], "only known errors come", events["error"])
    figures = check_work(run) | check_jobs(run) | check_ticks(run) | check_mail(run)
    figures |= check_what_spots_said(run) | check_payments(run) | check_talks(run)
    return figures | check_calls(run) | check_flows(run)


def check_processes(run):
    events, lives = run.events, defaultdict(list)
    for _, pid, _, _, _, *sizes in events["sample"]:
        lives[pid].append(sizes)
    for _, _, name, _, fired, _ in events["fault"]:
        run.require(fired, "every planned fault fires", name)
    cancelled_calls = sum(in_time for _, _, in_time in events["interrupted"])
    run.require(cancelled_calls, "every planned fault fires", "cancelled calls")
    for _, _, names in events["leftovers"]:
        run.require(not names, "the store holds no leftovers", names)

    life = max(lives.values(), key=len)
    quarter = max(len(life) // 4, 1)
    (memory, threads), (last_memory, last_threads) = (
        map(statistics.median, zip(*part, strict=True))
        for part in (life[-3 * quarter :][:quarter], life[-quarter:])
    )
    if len(life) > 120:
        run.require(
            last_memory < memory * 1.25 and last_threads < threads + 16,
            "memory and threads level off",
        )
    sample = events["ran"][::100]
    quiet = sum(not run.struck(pid, at) for at, pid, *_ in sample) / max(len(sample), 1)
    return {
        "tasks with no excuse for a repeat": f"{quiet:.0%}",
        "cancelled calls": cancelled_calls,
        "faults": len(events["fault"]),
        "longest node life": f"{len(life)} s",
        "its MB": f"{memory:.0f} to {last_memory:.0f}",
        "its threads": f"{threads:.0f} to {last_threads:.0f}",
    }


def check(path):
    """Returns the cases against each rule that was broken, and the run's figures."""
    with open(path) as file:
        run = Run(map(json.loads, file))
    figures = check_cluster(run) | check_rows_and_files(run) | check_declarations_and_watches(run)
    figures |= check_processes(run)
    return dict(run.violations), figures
