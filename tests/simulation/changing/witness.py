"""The invariants of a changing world. They are judged by what nodes, people and the provider see."""

from collections import Counter, defaultdict

from simulation import witness
from simulation.changing.programs import DEPLOYS

_CALL = ("site", "row", "amount")


def approves(row):
    return row != "C"


class Witness(witness.Witness):
    """It keeps the checks of each commit and of the stored thread."""

    def __init__(self, world):
        super().__init__(world)
        self.changes = []  # while there is none, the program has no excuse for a conflict
        self.equals = Counter(world.program.rows)
        self._cleared = None  # how many changes there had been when `check` last found nothing
        self._declined = False  # a call has been declined since then
        self._went_back = False
        self._asks_ahead = False  # an open question may stand before calls that have been made
        self._ids = defaultdict(set)  # of each question that was shown on this branch

    def _saw(self, thread, event, machine):
        self._note((machine.event_store.leases.process[:4], thread.id, event))
        self.counts[kind := type(event).__name__] += 1
        if kind == "NodeFailed" and event.error["type"] == "EffectConflict":
            # Check calls no provider, so it cannot know of a decline that is yet to come.
            unforeseeable = self._declined and "calls second_provider" in event.error["message"]
            if self._cleared == len(self.changes) and not unforeseeable:
                self.fail("check", f"check found nothing, and then: {event.error['message']}")
        elif kind == "EffectFailed" and event.attempt:
            self._declined = True
        elif kind == "Interrupted":  # check cannot see past a question that has no answer
            self._cleared, self._asks_ahead = None, self._went_back or bool(self.changes)
        elif kind == "Resumed" and self._asks_ahead:
            self._cleared = None

    def happened(self, what, detail="", *, harmless=False):
        self._note(f"{what} {detail}")
        self.counts[what] += 1
        if not harmless:
            self.changes.append(what)
            self._asks_ahead |= what not in DEPLOYS

    # Questions

    def shown(self, question, id):
        ids = self._ids[repr(sorted(question.items()))]
        ids.add(id)
        if len(ids) > max(self.equals[question["row"]], 1) and not self.changes:
            self.fail("asked once", f"nothing changed, and {question} was asked {len(ids)} times")

    def forked(self):
        self._ids.clear()
        self._cleared, self._went_back = None, True

    def heard(self, question, answer):
        if question not in answer["for"]:
            self.fail("own answer", f"{question} got the answer to {answer['for']}")

    # Calls

    def charged(self, receipt):
        self._note(f"charged {receipt}")
        same = [r for r in self.world.provider.charges if (r["site"], r["row"]) == _call(receipt)[:2]]
        if len(same) > max(self.equals[receipt["row"]], 1):
            self.fail("no repeat", f"row {receipt['row']} was paid {len(same)} times: {same}")
        if self.world.release.spec.stages[receipt["site"]].asks and not approves(receipt["row"]):
            self.fail("own answer", f"{receipt} was paid although it was rejected")

    def received(self, item, result):
        if any(part and _call(part) != _call(item) for part in (result["item"], result["receipt"])):
            self.fail("own result", f"the call for {item} got {result}")
        return result

    def failed(self, error):
        """Gives whether trying again can help."""
        if "Flaky" in error or "ThreadParked" in error:
            return True
        if "EffectConflict" in error:
            self.counts["conflict"] += 1
            if not self.changes:
                self.fail("no false conflict", error)
        elif not ("Declined" in error and "rename the class" in self.changes):
            self.fail("errors", error)
        return False

    # Deploys

    def traces(self):
        """What `check` must leave as it is."""
        return len(self.world.provider.calls), self.counts.total()

    def checked(self, report, traces):
        if self.traces() != traces:
            self.fail("check", "check made a call or a commit")
        if not (report.ok or self.changes):
            self.fail("check", f"nothing changed, and check reports {report.stranded}")
        self.happened("check passed" if report.ok else "check reported", report.stranded, harmless=True)
        self._cleared, self._declined = len(self.changes) if report.ok else None, False

    # The end

    def conclude(self, ended):
        provider, stages = self.world.provider, self.world.release.spec.stages
        self.counts[f"ended {ended.status}"] += 1
        self._check_storage(self.threads[ended.thread_id])
        due = provider.charges if ended.status == "cancelled" else []
        if ended.status != "failed" and sorted(map(repr, provider.refunds)) != sorted(map(repr, due)):
            self.fail("compensation", f"{due} had to be refunded, and {provider.refunds} were")
        if not self.changes:
            rows = self.world.program.rows
            due = [(i, row) for i, s in enumerate(stages) for row in rows if approves(row) or not s.asks]
            if sorted(_call(receipt)[:2] for receipt in provider.charges) != due:
                self.fail("same ending", f"nothing changed, so {due} had to be paid: {provider.charges}")
            kept = {result["receipt"]["number"] for result in ended.values["seen"] if result["receipt"]}
            if len(kept) != len(due):
                self.fail("own result", f"of {provider.charges}, the state has only the receipts {kept}")


def _call(part):
    return tuple(part[name] for name in _CALL)
