"""An approval and a payment, for the tests of approvals to share."""

from flows import chain, thread

from foldline import Command, approval, effect


class Purchase:
    """Thread t asks for `n`. `options` are those of the approval, and may be changed as by a deploy."""

    def __init__(self, log, **options):
        self.log, self.paid = log, []
        self.options = {"name": "finance", "role": "finance", "exclude": ["Ana Díaz"], "quorum": 2} | options

        @effect
        def charge(amount):
            self.paid.append(amount)

        def approve(state):
            decision = approval({"amount": state["n"]}, **self.options)
            if decision:
                charge(state["n"])
            return {"value": decision}

        self.graph = chain(log, approve, name="purchases")

    def ask(self, amount=100):
        (self.question,) = self.graph.invoke({"n": amount}, thread())["__interrupt__"]
        return self

    def vote(self, actor, value=True, roles=("finance",), comment=None):
        self.log.answer("t", self.question.id, value, actor, comment, roles=roles)

    def resume(self, actor, value=True, roles=("finance",), comment=None, **more):
        command = Command(resume={self.question.id: value}, actor=actor, comment=comment, roles=roles, **more)
        return self.graph.invoke(command, thread())

    def go_on(self):
        """The decision, if there is one by now."""
        return self.graph.invoke(None, thread()).get("value")

    def open(self):
        (question,) = self.log.thread("t").interrupts
        return question

    def voters(self):
        return [vote.actor for vote in self.open().approval.votes]
