"""An approver, an editor and an operator. They see the thread and change it only through public calls.

Workers are real ones, which make one pass or serve for a moment and then drain.
"""

import asyncio

import foldline
from foldline import NOT_DONE, Command, Log, Worker
from foldline.testing.processes import Killed, Process
from simulation.changing.programs import Refusal
from simulation.changing.witness import approves
from simulation.programs import Flaky
from simulation.scheduler import Event, wait_for

THREAD = "t"
CONFIG = {"configurable": {"thread_id": THREAD}}
_MOST_TURNS = 400
_OF_ANY_CALL = (Killed, foldline.LogUnavailable, foldline.ThreadBusy)
_OF_A_RUN = (Flaky, foldline.EffectInDoubt, foldline.RunCancelled)


class People:
    def __init__(self, world):
        self.world, self.witness, self.random = world, world.witness, world.random
        self.news = Event()
        self._log = Log(Process(world.database).event_store)  # it only reads, so it meets no fault
        self._acting = 0
        self._rivalry = self.random.choice([0, 0.3])
        self._forks = self.random.choice([0, 0, 1, 1, 2])
        self._retries = self.random.choice([0, 1, 2])  # of a failure that will not pass by itself
        self._cancels = self._maybe(0.3)
        self._fees = iter(range(1, _MOST_TURNS))

    def _maybe(self, chance):
        return self.random.random() < chance

    def live(self):
        while not self.world.database.head(THREAD):
            self._act(self._submit, wait=True)
        for _ in range(_MOST_TURNS):
            if self.witness.violation:
                return None
            thread = self._log.thread(THREAD)
            if not self._take_turn(thread):
                if not self._acting and len(self.world.clock.strands) == 1:
                    return self.witness.conclude(thread)
                self.world.clock.sleep(0.3)
        return self.witness.fail("progress", f"the thread never comes to rest: {self._log.thread(THREAD)}")

    def _take_turn(self, thread):
        """False if there is nothing left to do."""
        status = thread.status
        undoing = self.witness.counts["CancelRequested"]
        passes = status == "failed" and self.witness.failed(thread.error)
        if not undoing and "stage" in thread.values and self._change(thread):
            return True
        if status == "failed" and (passes or self._retries):
            self._retries -= not passes
            self._act(self._retry, wait=True)
        elif status in ("done", "failed", "cancelled"):
            if undoing or not self._cancels or "rename effects" in self.witness.changes:
                return False
            self._act(lambda machine: machine.log.cancel(THREAD), wait=True)
        elif status == "in_doubt":
            self._settle(thread)
        elif status == "waiting" and thread.interrupts:
            asked = self.random.choice(thread.interrupts)
            self._act(self._answer, asked, self._read(asked))
        else:
            self._let_workers_go_on(thread)
        return True

    def _change(self, thread):
        world, at_rest = self.world, thread.status in ("done", "failed")
        if self._forks and self._maybe(0.8 if at_rest else 0.08):
            self._forks -= 1
            self._act(self.random.choice([self._fork, self._fork, self._go_back]), thread, wait=True)
        elif world.may_change("deploys", 0.5 if at_rest and self._forks else 0.25):
            world.deploy()
            self._maybe_check(0.7)
        elif not at_rest and (world.may_change("edits", 0.25) or self._maybe(0.02)):
            self._act(self._edit, thread, wait=True)
        else:
            return not at_rest and self._maybe_check(0.03)
        return True

    def _act(self, action, *args, wait=False):
        machine, done = self.world.machine(), Event()

        def act():
            try:
                action(machine, *args)
            except* _OF_ANY_CALL:
                pass
            except* Exception as errors:
                self.witness.fail("errors", f"{action.__name__} raised {errors.exceptions!r}", errors)
            finally:
                self._acting -= 1
                done.set()

        self._acting += 1
        self.world.clock.spawn(act, machine)
        rushes = not wait and self._acting < 3 and self._maybe(self._rivalry)
        done.wait(self.random.random() * 0.05 if rushes else None)

    # Callers and workers

    def _invoke(self, machine, input, config=CONFIG):
        try:
            if machine.release.spec.asynchronous:
                wait_for(machine.graph.ainvoke(input, config))
            else:
                machine.graph.invoke(input, config)
        except* _OF_A_RUN:
            pass
        except* (foldline.EffectConflict, foldline.RecordedFailure, Refusal) as errors:
            self.witness.failed(repr(errors.exceptions))
        except* foldline.LogError:
            if machine.sound:
                raise

    def _submit(self, machine):
        input = {"rows": self.world.rows, "fee": 0}
        machine.graph.start(input, CONFIG) if self._maybe(0.5) else self._invoke(machine, input)

    def _let_workers_go_on(self, thread):
        clock = self.world.clock
        if thread.status in ("running", "compensating"):
            clock.sleep(0.25)
        elif thread.wake_at:
            clock.sleep(max((thread.wake_at - clock.time).total_seconds(), 0))
        self._act(self._work)

    def _work(self, machine):
        worker, moment = Worker(machine.graph), self.random.random() * 0.2

        async def serve():
            async with worker:
                await asyncio.sleep(moment)

        self.witness.counts["worker"] += 1
        if self._maybe(0.6):
            worker.run_due()
        elif machine.release.spec.asynchronous:
            wait_for(serve())
        else:
            with worker:
                self.world.clock.sleep(moment)

    # The approver

    def _read(self, asked):
        """It counts as shown now: the process that takes the answer may stall until after a fork."""
        if not (isinstance(asked.value, dict) and "text" in asked.value):  # it is a breakpoint
            return None
        shown = {key: value for key, value in asked.value.items() if key != "at"} | {"name": asked.name}
        self.witness.shown(shown, asked.id)
        return shown

    def _answer(self, machine, asked, shown):
        """The answer names the question that was read, so the node can tell whether it is its own."""
        answer, edit = None, None
        if shown:
            answer = {"approved": approves(shown["row"]), "for": [shown]}
            # Were rows or code to change too, nobody could tell which question the edit has turned it into.
            if self.world.kinds == {"edits"} and "fee" in shown and self.world.may_change("edits", 0.3):
                edit = {"fee": next(self._fees)}
                answer["for"].append(shown | edit)
                self.witness.happened("answer with an edit", edit)
        try:
            if edit or self._maybe(0.4):
                self._invoke(machine, Command(resume={asked.id: answer}, update=edit))
            else:
                machine.log.answer(THREAD, asked.id, answer)
        except (foldline.InvalidAnswer, foldline.ThreadBlocked):
            if not edit and asked.id in [still.id for still in self._log.thread(THREAD).interrupts]:
                raise

    # The editor

    def _values(self, thread):
        if not self.world.may_change("edits", 0.8):
            self.witness.happened("note edited", harmless=True)
            return {"note": self.world.clock.now()}
        if self._maybe(0.6):
            return {"rows": self.world.other_rows(thread.values["rows"])}
        self.witness.happened("fee edited")
        return {"fee": next(self._fees)}

    def _update(self, machine, config, values, as_node=None):
        try:
            return machine.graph.update_state(config, values, as_node)
        except foldline.ThreadBlocked:
            return None

    def _edit(self, machine, thread):
        self._update(machine, CONFIG, self._values(thread))

    def _go_back(self, machine, thread):
        self.witness.happened("edit as an earlier node", harmless=True)
        load = f"load{self.random.randint(0, thread.values['stage'])}"
        self.witness.forked()
        try:
            self._update(machine, CONFIG, self._values(thread), load)
        finally:
            self.witness.forked()

    def _fork(self, machine, thread):
        self.witness.happened("fork", harmless=True)
        past = [state for state in machine.graph.get_state_history(CONFIG) if "rows" in state.values]
        config = self.random.choice(past).config
        self.witness.forked()
        try:
            if self._maybe(0.5):
                self._update(machine, config, self._values(thread))
            else:
                self._invoke(machine, None, config)
        except foldline.ThreadBlocked:
            pass
        finally:
            self.witness.forked()

    # The operator

    def _retry(self, machine):
        try:
            self._invoke(machine, None) if self._maybe(0.5) else machine.log.retry(THREAD)
        except foldline.StateConflict:  # a rival has continued it
            return

    def _maybe_check(self, chance):
        """Only while nothing runs, and no process of an older release is left to change the thread."""
        world = self.world
        one_release = all(machine.dead or machine.release is world.release for machine in world.machines)
        if not (one_release and self._maybe(chance)):
            return False
        while len(world.clock.strands) > 1:
            world.clock.sleep(0.3)
        self._act(self._check, wait=True)
        return True

    def _check(self, machine):
        traces, self.world.still = self.witness.traces(), True
        try:
            self.witness.checked(foldline.check(machine.graph), traces)
        finally:
            self.world.still = False

    def _settle(self, thread):
        """Before it says that a call was not made, the operator stops each process that could yet make it."""
        doubts = [record for record in thread.effects if record.status == "in_doubt"]
        if not doubts or (thread.wake_at and self._maybe(0.8)):
            return self._let_workers_go_on(thread)
        if self.world.provider.find(doubts[0].key) is NOT_DONE:
            self.world.stop_all()
            self.world.clock.sleep(0.5)
        return self._act(self._resolve, doubts[0], wait=True)

    def _resolve(self, machine, doubt):
        try:
            machine.log.resolve(doubt.key, self.world.provider.find(doubt.key), attempt=doubt.attempts)
        except foldline.StateConflict:  # it was settled meanwhile
            return
