"""The checks that ask the same questions in two ways, and expect the same answers."""

from typing import Any

from omnizoo.llm import LLM
from omnizoo.outputs import RequestOutput
from omnizoo.plugin import AnyModality
from omnizoo.sampling_params import SamplingParams
from omnizoo.testing.breach import Breach, Skip, blame, member_of
from omnizoo.testing.samples import Sample
from omnizoo.testing.subject import Subject, chat_part

_TOLERANCE = 2e-3
_GREEDY = SamplingParams(temperature=0, max_tokens=3, ignore_eos=True, logprobs=5)
_QUESTION = "What is this? Say it in a few words, please."


def check_caches(subject: Subject, modality: AnyModality) -> None:
    for sample, usual in _usual_answers(subject, modality).items():
        llm = subject.engine()
        llm.reset_prefix_cache()
        llm.reset_mm_cache()
        _compare(subject, sample, usual, llm, "when it is asked again with empty caches")
        _compare(subject, sample, usual, llm, "when its prefix is cached")
        llm.reset_prefix_cache()
        _compare(subject, sample, usual, llm, "when its rows are cached")


def check_chunking(subject: Subject) -> None:
    usual = _all_usual_answers(subject)
    # A prime that cuts through most things, and leaves a long prompt few enough steps.
    longest = max((len(answer.prompt_token_ids) for answer in usual.values()), default=0)
    length = 7 if longest < 300 else 61
    llm = subject.engine(max_num_batched_tokens=length, max_num_seqs=1)
    for sample, answer in usual.items():
        _compare(subject, sample, answer, llm, f"with max_num_batched_tokens={length}")


def check_back_ends(subject: Subject) -> None:
    usual = _all_usual_answers(subject)
    llm = subject.engine(kernels="auto" if subject.usual_kernels == "reference" else "reference")
    if llm.kernels == subject.usual_kernels:
        raise Skip("only the reference back end runs here")
    for sample, answer in usual.items():
        _compare(subject, sample, answer, llm, f"from the {subject.usual_kernels} to the {llm.kernels} back end")


def _all_usual_answers(subject: Subject) -> dict[Sample, RequestOutput]:
    return {s: answer for modality in subject.modalities for s, answer in _usual_answers(subject, modality).items()}


def _usual_answers(subject: Subject, modality: AnyModality) -> dict[Sample, RequestOutput]:
    """For the item with the most pieces, and of those the most rows."""
    if modality.kind not in subject.usual_answers:
        layouts = subject.small_samples(modality)
        sample = max(layouts, key=lambda sample: (len(layouts[sample].piece_costs), layouts[sample].num_rows))
        subject.usual_answers[modality.kind] = {sample: _ask(subject, sample, subject.engine())}
    return subject.usual_answers[modality.kind]


def _ask(subject: Subject, sample: Sample, llm: LLM) -> RequestOutput:
    modality = sample.modality
    with blame(f"{type(modality).__name__} or {type(subject.family.prompt_format).__name__}", sample):
        if subject.chats:
            content = [chat_part(sample), {"type": "text", "text": _QUESTION}]
            return llm.chat([{"role": "user", "content": content}], _GREEDY, use_tqdm=False)[0]
        prompt = {
            "prompt": modality.placeholder.replace("{n}", "1") + _QUESTION,
            "multi_modal_data": {modality.kind: [sample.media()]},
        }
        return llm.generate(prompt, _GREEDY, use_tqdm=False, mm_processor_kwargs=sample.changes)[0]


def _compare(subject: Subject, sample: Sample, usual: RequestOutput, llm: LLM, when: str) -> None:
    answer = _ask(subject, sample, llm)
    if answer.prompt_token_ids != usual.prompt_token_ids:
        member = f"{member_of(sample.modality, 'replace')} or {member_of(subject.family.prompt_format, 'render')}"
        raise Breach(member, sample, f"the prompt's token ids change {when}.")
    if not (gap := _gap(usual.outputs[0], answer.outputs[0])) <= _TOLERANCE:
        encoder = llm._front.model.base.encoders[sample.modality.kind]
        member = f"{member_of(sample.modality, 'preprocess')}, {member_of(encoder, 'encode')} or Family.decoder"
        raise Breach(member, sample, f"the answer's log-probabilities change by {gap:.2g} {when}.")


def _gap(first: Any, second: Any) -> float:
    """Up to the first token that differs, which a near tie may decide either way."""
    gaps = []
    for ours, theirs, *tokens in zip(first.logprobs, second.logprobs, first.token_ids, second.token_ids, strict=True):
        for own, other in ((ours, theirs), (theirs, ours)):
            least = min(entry.logprob for entry in other.values())
            gaps += [entry.logprob - (other[t].logprob if t in other else least) for t, entry in own.items()]
        if tokens[0] != tokens[1]:
            break
    return float(max(gaps))
