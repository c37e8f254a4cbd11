"""The checks that ask the same questions in two ways, and expect the same answers."""

from typing import Any

from omnizoo.llm import LLM
from omnizoo.outputs import RequestOutput
from omnizoo.sampling_params import SamplingParams
from omnizoo.testing.breach import Breach, Skip, blame, member_of
from omnizoo.testing.samples import Sample
from omnizoo.testing.subject import Subject, chat_part

_TOLERANCE = 2e-3
_GREEDY = SamplingParams(temperature=0, max_tokens=3, ignore_eos=True, logprobs=5)
_CHUNK = 13  # a prime, which cuts through tiles and pages
_NUM_TEXT_TOKENS = 41
_TEXT = "a prompt of text alone"
_QUESTION = "What is this? Say it in a few words, please."


def check_caches(subject: Subject) -> None:
    for sample, usual in _usual_answers(subject).items():
        llm = subject.engine()
        llm.reset_prefix_cache()
        llm.reset_mm_cache()
        _compare(subject, sample, usual, llm, "when it is asked again with empty caches")
        _compare(subject, sample, usual, llm, "when its prefix is cached")
        if sample:
            llm.reset_prefix_cache()
            _compare(subject, sample, usual, llm, "when its rows are cached")


def check_chunking(subject: Subject) -> None:
    usual = _usual_answers(subject)
    llm = subject.engine(max_num_batched_tokens=_CHUNK, max_num_seqs=1)
    for sample, answer in usual.items():
        _compare(subject, sample, answer, llm, f"with max_num_batched_tokens={_CHUNK}")


def check_back_ends(subject: Subject) -> None:
    usual = _usual_answers(subject)
    llm = subject.engine(kernels="auto" if subject.usual_kernels == "reference" else "reference")
    if llm.kernels == subject.usual_kernels:
        raise Skip("only the reference back end runs here")
    for sample, answer in usual.items():
        _compare(subject, sample, answer, llm, f"from the {subject.usual_kernels} to the {llm.kernels} back end")


def _usual_answers(subject: Subject) -> dict[Sample | None, RequestOutput]:
    """About text alone, which None stands for, and about each modality's item of the most pieces and rows."""
    if not subject.usual_answers:
        samples: list[Sample | None] = [None]
        for modality in subject.modalities:
            ranks = {s: (len(own.piece_costs), own.num_rows) for s, own in subject.small_samples(modality).items()}
            samples.append(max(ranks, key=ranks.__getitem__))
        subject.usual_answers = {sample: _ask(subject, sample, subject.engine()) for sample in samples}
    return subject.usual_answers


def _ask(subject: Subject, sample: Sample | None, llm: LLM) -> RequestOutput:
    if sample is None:
        with blame(_decoder(subject), _TEXT):
            count = min(_NUM_TEXT_TOKENS, llm.memory_plan.max_model_len - 4)
            # Low ids are ordinary text in any vocabulary, and ids pass by a format that insists on media.
            token_ids = [(10 + 7 * index % 50) % subject.family.decoder.vocab_size for index in range(count)]
            return llm.generate({"prompt_token_ids": token_ids}, _GREEDY, use_tqdm=False)[0]
    modality = sample.modality
    with blame(_prompt_makers(subject, sample), sample):
        if subject.chats:
            content = [chat_part(sample), {"type": "text", "text": _QUESTION}]
            return llm.chat([{"role": "user", "content": content}], _GREEDY, use_tqdm=False)[0]
        prompt = {
            "prompt": modality.placeholder.replace("{n}", "1") + _QUESTION,
            "multi_modal_data": {modality.kind: [sample.media()]},
        }
        return llm.generate(prompt, _GREEDY, use_tqdm=False, mm_processor_kwargs=sample.changes)[0]


def _compare(subject: Subject, sample: Sample | None, usual: RequestOutput, llm: LLM, when: str) -> None:
    answer = _ask(subject, sample, llm)
    if sample and answer.prompt_token_ids != usual.prompt_token_ids:
        raise Breach(_prompt_makers(subject, sample), sample, f"the prompt's token ids change {when}.")
    if (gap := _gap(usual.outputs[0], answer.outputs[0])) > _TOLERANCE:
        member = _decoder(subject)
        if sample:  # text alone has passed, which clears the decoder
            encoder = llm._front.model.base.encoders[sample.modality.kind]
            member = f"{member_of(sample.modality, 'preprocess')} or {member_of(encoder, 'encode')}"
        raise Breach(member, sample or _TEXT, f"the answer's log-probabilities change by {gap:.2g} {when}.")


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
