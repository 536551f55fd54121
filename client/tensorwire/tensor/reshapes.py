"""Whether a reshape gives a view. That depends on strides, so also on what a proxy or a result of cond stands for."""

from tensorwire.tensor import writes
from tensorwire.tensor.base import Tensor
from tensorwire.tensor.ops import local
from tensorwire.tensor.parties import Party
from tensorwire.tensor.scope import Tracer
from tensorwire.tensor.steps import Reshape, Step
from tensorwire.tensor.undecided import as_party, party_of
from tensorwire.tensor.views import as_view, root_of, view_of

_MAX_PATHS = 64


def reshapes_as_view(x: Tensor, shape: tuple[int, ...], contiguous: bool = False) -> bool:
    x = local(x)
    if view_of(x) is None and party_of(x) is None and not isinstance(x._value.owner, Tracer):
        return True
    return is_view(x, Reshape((Step("reshape", (), {"shape": shape}),), contiguous))


def is_view(x: Tensor, reshape: Reshape) -> bool:
    answers = _answers(x, reshape)
    if len(answers) == 1:
        return answers.pop()
    if isinstance(root_of(x)._value.owner, Tracer):  # the branch has not been taken yet
        as_party(root_of(x)).guessed = True
        return True
    writes.settle(x)
    return all(_answers(x, reshape))


def _answers(x: Tensor, reshape: Reshape) -> set[bool]:
    root, steps, _, _ = as_view(x)
    reshape, region = reshape.after(steps), root._value.owner
    if isinstance(region, Tracer) and not region.floating and (outer := region.outer_of(root)) is not None:
        if isinstance(root_of(outer)._value.owner, Tracer):
            return _answers(outer, reshape)
        answer = is_view(outer, reshape)
        region.note_reshape(root, reshape, answer)
        return {answer}
    party = party_of(root)
    return {reshape.is_view_of(root._value.spec)} if party is None else _along_links(party, reshape)


def _along_links(party: Party, reshape: Reshape) -> set[bool]:
    answers, paths = set(), [(party, reshape)]
    for member, whole in paths:
        if len(paths) > _MAX_PATHS:
            return {False, True}
        if member is not party and not member.links and member.root is not None:
            answers |= _answers(member.root, whole)
        else:
            answers.add(whole.is_view_of(member.spec))
        for link in member.links:
            if (path := (link.base, whole.after(link.steps))) not in paths:
                paths.append(path)
    return answers
