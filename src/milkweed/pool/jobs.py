"""Which job a node that has just come belongs to. Pure."""

from collections.abc import Collection, Sequence

from milkweed.pool.roster import Member


def choose_job(
    me: Member, members: Sequence[Member], lost: Collection[int], most: int | None, may_wait: bool
) -> int:
    """Returns the id of the job's first node, perhaps ours; or 0 while an older node has yet to choose.

    Jobs can follow each other under one name. Where no launcher names them, they can also run at once,
    and are told apart only by having at `most` so many nodes.
    """
    namesakes = [
        each
        for each in members
        if each.name_digest == me.name_digest and each.node_id != me.node_id
    ]
    present = [each for each in namesakes if each.is_live and each.node_id not in lost]
    for job in dict.fromkeys(each.job for each in sorted(present, key=lambda each: each.age)):
        nodes = [each for each in namesakes if each.job == job and not each.is_dead]
        has_ended_here = any(each.machine == me.machine and each.is_finished for each in nodes)
        if job and not has_ended_here and (most is None or len(nodes) < most):
            return job
    return (
        0
        if may_wait and any(not each.job and each.age < me.age for each in present)
        else me.node_id
    )
