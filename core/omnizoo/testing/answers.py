"""The checks that ask the same questions in two ways, and expect the same answers."""

from typing import Any

from omnizoo.frontend import Frontend
from omnizoo.outputs import RequestOutput
from omnizoo.prompt.inputs import PromptInput, read_prompt
from omnizoo.prompt.messages import read_chat
from omnizoo.sampling_params import SamplingParams
from omnizoo.testing.samples import Sample
from omnizoo.testing.subject import Subject, chat_part
from omnizoo.testing.violation import Skip, Violation, blame, member_of

_TOLERANCE = 2e-3
_GREEDY = SamplingParams(temperature=0, max_tokens=3, ignore_eos=True, logprobs=5)
_CHUNK = 13  # a prime, which cuts through tiles and pages
_NUM_TEXT_TOKENS = 41
_TEXT = "a prompt of text alone"
_QUESTION = "What is this? Say it in a few words, please."


def check_caches(subject: Subject) -> None:
    for sample, usual in _usual_answers(subject).items():
        front = subject.engine()
        front.reset_prefix_cache().result()
        front.reset_mm_cache().result()
        _compare(subject, sample, usual, front, "when it is asked again with empty caches")
        _compare(subject, sample, usual, front, "when its prefix is cached")
        if sample:
            front.reset_prefix_cache().result()
            _compare(subject, sample, usual, front, "when its rows are cached")


def check_chunking(subject: Subject) -> None:
    usual = _usual_answers(subject)
    front = subject.engine(max_num_batched_tokens=_CHUNK, max_num_seqs=1)
    for sample, answer in usual.items():
        _compare(subject, sample, answer, front, f"with max_num_batched_tokens={_CHUNK}")


def check_back_ends(subject: Subject) -> None:
    usual = _usual_answers(subject)
    front = subject.engine(kernels="auto" if subject.usual_kernels == "reference" else "reference")
    if (kernels := front.model.kernels.name) == subject.usual_kernels:
        raise Skip("only the reference back end runs here")
    for sample, answer in usual.items():
        _compare(subject, sample, answer, front, f"from the {subject.usual_kernels} to the {kernels} back end")


def _usual_answers(subject: Subject) -> dict[Sample | None, RequestOutput]:
    """About text alone, which None stands for, and about each modality's item of the most pieces and rows."""
    if not subject.usual_answers:
        samples: list[Sample | None] = [] if subject.config.plan.cross_cache_items else [None]
        for modality in subject.modalities:
            ranks = {s: (len(own.piece_costs), own.num_rows) for s, own in subject.small_samples(modality).items()}
            samples.append(max(ranks, key=ranks.__getitem__))
        subject.usual_answers = {sample: _ask(subject, sample, subject.engine()) for sample in samples}
    return subject.usual_answers


def _ask(subject: Subject, sample: Sample | None, front: Frontend) -> RequestOutput:
    if sample is None:
        with blame(_decoder(subject), _TEXT):
            count = min(_NUM_TEXT_TOKENS, front.config.plan.max_model_len - 4)
            # Low ids are ordinary text in any vocabulary, and ids pass by a format that insists on media.
            token_ids = [(10 + 7 * index % 50) % subject.family.decoder.vocab_size for index in range(count)]
            return front.run(PromptInput(token_ids=token_ids), _GREEDY)
    with blame(_prompt_makers(subject, sample), sample):
        if subject.chats:
            return front.run(read_chat([{"role": "user", "content": [chat_part(sample), _QUESTION]}]), _GREEDY)
        prompt = {
            "prompt": sample.modality.placeholder.replace("{n}", "1") + _QUESTION,
            "multi_modal_data": {sample.modality.kind: [sample.media()]},
        }
        return front.run(read_prompt(prompt, sample.changes), _GREEDY)


def _compare(subject: Subject, sample: Sample | None, usual: RequestOutput, front: Frontend, when: str) -> None:
    answer = _ask(subject, sample, front)
    if sample and answer.prompt_token_ids != usual.prompt_token_ids:
        raise Violation(_prompt_makers(subject, sample), sample, f"the prompt's token ids change {when}.")
    if (gap := _gap(usual.outputs[0], answer.outputs[0])) > _TOLERANCE:
        member = _decoder(subject)
        if sample and not sample.modality.is_cross_attended:  # text alone has passed, which clears the decoder
            encoder = front.model.base.encoders[sample.modality.kind]
            member = f"{member_of(sample.modality, 'preprocess')} or {member_of(encoder, 'encode')}"
        raise Violation(member, sample or _TEXT, f"the answer's log-probabilities change by {gap:.2g} {when}.")


def _decoder(subject: Subject) -> str:
    return "Family.decoder_module" if subject.family.decoder_module else "Family.decoder"


def _prompt_makers(subject: Subject, sample: Sample) -> str:
    return f"{member_of(sample.modality, 'replace')} or {member_of(subject.family.prompt_format, 'render')}"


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
