"""A checkpoint's drafting head drafts what it should, however its cache was filled, and changes no answer."""

import os
from collections import defaultdict
from dataclasses import replace
from functools import cache

import pytest
import torch
from safetensors.torch import load_file, save_file

from conformance import BACK_ENDS, TOLERANCE, image, pack, published
from conformance.families import embeddings_of
from omnizoo import LLM, CheckpointError, EngineArgs, InputError, SamplingParams
from omnizoo.engine.drafter import Drafter
from omnizoo.engine.drafting_head import HeadProposer
from omnizoo.kernels import PAGE_SIZE
from omnizoo.model.loading.blueprint import Blueprint
from omnizoo.model.loading.formats import Formats
from omnizoo.startup.config import configure

DENSE, MIXTURE = pack("qwen3.5"), pack("qwen3.5-moe")
MTP = {"method": "mtp", "num_speculative_tokens": 3}
thorough = pytest.mark.skipif(not os.environ.get("OMNIZOO_TEST_ALL_CASES"), reason="set OMNIZOO_TEST_ALL_CASES=1")


def greedy(count):
    return SamplingParams(temperature=0, max_tokens=count, ignore_eos=True, presence_penalty=0)


def metric(llm, name):
    return next(each.value for each in llm.get_metrics() if each.name.endswith(name))


def changed(folder, change):
    tensors = load_file(DENSE.copy(folder) / "model.safetensors")
    save_file(change({name: tensor.clone() for name, tensor in tensors.items()}), folder / "model.safetensors")
    return folder


@pytest.fixture
def ask(monkeypatch):
    """Has the head asked after every so many tokens, and by nobody else. Gives each context's tokens and logprobs."""

    def start(every, count, looks_up=False):
        drafts, propose, follow, run = {}, HeadProposer.propose, HeadProposer.follow, HeadProposer._run
        scores = defaultdict(list)

        def run_and_score(self, feeds, hidden):
            output = run(self, feeds, hidden)
            for feed, logits in zip(feeds, output[1], strict=False):
                scores[id(feed.pages)].append(logits.log_softmax(-1).max().item())
            return output

        def follow_and_ask(self, chunks, hidden):
            follow(self, chunks, hidden)
            scores.clear()
            due = [chunk.sequence for chunk in chunks if len(chunk.sequence.token_ids) % every == 0]
            wanted = {own: min(count, len(own.pages) * PAGE_SIZE + 1 - own.num_computed) for own in due}
            for own, draft in propose(self, wanted).items():
                drafts[tuple(own.token_ids)] = draft.tokens, scores[id(own.pages)]

        monkeypatch.setattr(HeadProposer, "_run", run_and_score)
        monkeypatch.setattr(HeadProposer, "follow", follow_and_ask)
        monkeypatch.setattr(HeadProposer, "propose", lambda self, wanted: {})
        if not looks_up:  # an accepted draft would pass over tokens
            monkeypatch.setattr(Drafter, "add_drafts", lambda self, chunks: chunks)
        return drafts

    return start


def assert_as_the_pack_expects(family, drafts, **options):
    cases = [case for case in family.cases.values() if "mtp_token_ids" in case.fields.get("debug", ())]
    with family.llm(speculative_config=MTP, **options) as llm:
        outputs = llm.generate([case.prompt for case in cases], cases[0].sampling)
    assert len(cases) == 2
    for case, output in zip(cases, outputs, strict=True):
        case.check(output)
        answer, debug = output.outputs[0].token_ids, case.fields["debug"]
        own = [drafts[(*output.prompt_token_ids, *answer[: index + 1])] for index in range(len(answer))]
        assert [tokens[0] for tokens, _ in own] == debug["mtp_token_ids"]
        assert [logprobs[0] for _, logprobs in own] == pytest.approx(debug["mtp_logprobs"], abs=TOLERANCE)


@pytest.mark.parametrize("kernels", BACK_ENDS)
@pytest.mark.parametrize("family", [DENSE, MIXTURE], ids=["dense", "mixture"])
def test_the_packs_drafts(family, kernels, ask):
    assert_as_the_pack_expects(family, ask(every=1, count=2), kernels=kernels)


@thorough
@pytest.mark.parametrize(
    ("family", "options"),
    [(MIXTURE, {"tensor_parallel_size": 2}), (DENSE, {"kernels": "triton"})],
    ids=["two-ranks", "triton"],
)
def test_the_packs_drafts_on_two_ranks_and_in_triton(family, options, ask):
    assert_as_the_pack_expects(family, ask(every=1, count=2), **options)


@cache
def oracle_parts():
    """transformers has no such head, but it has all of its parts."""
    from transformers import AutoModelForImageTextToText

    model = AutoModelForImageTextToText.from_pretrained(DENSE.model, dtype=torch.float32)
    text, tensors = model.model.language_model, load_file(DENSE.model / "model.safetensors")
    config = type(text.config)(**text.config.to_dict() | {"num_hidden_layers": 1, "layer_types": ["full_attention"]})
    head, size = type(text)(config), config.hidden_size
    head.fc = torch.nn.Linear(2 * size, size, bias=False)
    head.pre_fc_norm_embedding, head.pre_fc_norm_hidden = type(text.norm)(size), type(text.norm)(size)
    del head.embed_tokens
    head.load_state_dict({name[4:]: value for name, value in tensors.items() if name.startswith("mtp.")})
    return model, text, head.float()


@torch.no_grad()
def oracle(context, count, picture):
    model, text, head = oracle_parts()
    ids = torch.tensor([[*context, *[0] * count]])
    rows, is_pad = text.embed_tokens(ids), ids == model.config.image_token_id
    rows[is_pad] = picture["image_embeds"].float()
    positions, _ = model.model.get_rope_index(ids, is_pad.int(), image_grid_thw=picture["image_grid_thw"])
    rows, tokens, logprobs = rows[:, : len(context)], [], []
    hidden = text(inputs_embeds=rows[:, :-1], position_ids=positions[..., : len(context) - 1], use_cache=False)[0]
    for _ in range(count):
        joined = head.fc(torch.cat([head.pre_fc_norm_embedding(rows[:, 1:]), head.pre_fc_norm_hidden(hidden)], -1))
        last = head(inputs_embeds=joined, position_ids=positions[..., : joined.shape[1]], use_cache=False)[0][:, -1:]
        logprob, token = model.lm_head(last).log_softmax(-1).max(-1)
        rows, hidden = torch.cat([rows, text.embed_tokens(token)], 1), torch.cat([hidden, last], 1)
        tokens.append(token.item())
        logprobs.append(logprob.item())
    return tokens, logprobs


def test_long_drafts_after_a_picture_a_prefix_hit_a_preemption_idle_steps_and_lookups(ask):
    drafts, options = ask(every=11, count=3, looks_up=True), {"min_pixels": 1024}
    picture = image(DENSE.cases["one-image"].fields["media"]["image"][0]).resize((160, 128))
    prompts = [
        {"prompt": f"See <|vision_start|><|image_pad|><|vision_end|> and then say, in a few words, {what}."}
        | {"multi_modal_data": {"image": picture}, "mm_processor_kwargs": options}
        for what in ("what", "who is there", "why")
    ]
    page_bytes = configure(EngineArgs(str(DENSE.model), dtype="float32")).sizing.cache.token_bytes * PAGE_SIZE
    sizes = {"kv_cache_memory_bytes": 8 * page_bytes, "max_model_len": 128, "max_num_batched_tokens": 19}
    with DENSE.llm(speculative_config=MTP, **sizes) as llm:
        outputs = llm.generate(prompts[0], greedy(40)) + llm.generate(prompts[1:], greedy(50))
        assert metric(llm, "num_preemptions")
        assert metric(llm, "num_draft_tokens") > metric(llm, "num_accepted_tokens") > 0
    assert all(output.num_cached_tokens for output in outputs[1:])
    assert len(drafts) >= 5 and any(len(tokens) == 3 for tokens, _ in drafts.values())
    embedded = embeddings_of(DENSE.model, "image", [picture], **options)
    for context, (tokens, logprobs) in drafts.items():
        wanted = oracle(context, len(tokens), embedded)
        assert (tokens, logprobs) == (wanted[0], pytest.approx(wanted[1], abs=TOLERANCE))


@pytest.fixture(scope="module")
def foreseeing(tmp_path_factory):
    """Its layers add little, so a head that passes on the embedding is mostly right. Its answers seldom repeat."""

    def change(tensors):
        for name, tensor in tensors.items():
            tensor *= 0.01 if name.endswith(("o_proj.weight", "out_proj.weight", "down_proj.weight")) else 1
        embedding = tensors["model.language_model.embed_tokens.weight"]
        return tensors | {
            "lm_head.weight": embedding.roll(1, 0) * (0.15 / embedding.std()),
            "mtp.fc.weight": torch.eye(96, 192) + 0.1 * tensors["mtp.fc.weight"],
            "mtp.norm.weight": tensors["model.language_model.norm.weight"].clone(),
        }

    return changed(tmp_path_factory.mktemp("foreseeing"), change)


@pytest.mark.parametrize("quantization", [None, *(pytest.param(own, marks=thorough) for own in ("int8", "int4"))])
def test_answers_keep_their_bits_while_its_drafts_are_accepted(foreseeing, quantization, monkeypatch):
    monkeypatch.setattr(Blueprint, "drafting_cost", lambda *_: 0.05)  # as in a large model
    prompts = [DENSE.cases[name].prompt for name in ("one-image", "text-only")]
    params = [
        SamplingParams(temperature=0, max_tokens=40, ignore_eos=True, logprobs=2, prompt_logprobs=1),
        SamplingParams(temperature=1.5, top_k=0, seed=1, n=2, max_tokens=24, ignore_eos=True, logprobs=2),
    ]
    results = []
    for config in (False, MTP):
        with DENSE.llm(foreseeing, quantization=quantization, speculative_config=config) as llm:
            outputs = llm.generate(prompts, params)
        answers = [answer for output in outputs for answer in output.outputs]
        results.append([outputs[0].prompt_logprobs, *((answer.token_ids, answer.logprobs) for answer in answers)])
    assert results[0] == results[1]
    assert len(set(answers[0].token_ids)) > 30, "lookup could have drafted this"
    assert answers[0].num_accepted_tokens >= 10


def test_a_head_that_is_always_wrong_is_left_idle(monkeypatch):
    passes, run = [], HeadProposer._run

    def counted(self, feeds, states):
        passes.append(self.token_cost * feeds[0].num_outputs)
        return run(self, feeds, states)

    monkeypatch.setattr(HeadProposer, "_run", counted)
    with DENSE.llm(speculative_config=MTP) as llm:
        for _ in range(2):  # the first teaches it
            passes.clear()
            llm.generate("Hello", SamplingParams(temperature=2, top_k=0, seed=0, max_tokens=150, ignore_eos=True))
    assert sum(passes) < 0.02 * 150
    assert passes.count(0) <= 150 // PAGE_SIZE + 2


def test_a_head_that_fails_fails_no_request(monkeypatch, caplog):
    monkeypatch.setattr("omnizoo.blocks.drafting.DraftEmbedding.forward", lambda *_: 1 / 0)
    case = DENSE.cases["text-only"]
    with DENSE.llm(speculative_config=MTP) as llm:
        case.check(case.run(llm))
    assert "drafting head failed with ZeroDivisionError" in caplog.text


def planned(folder, config, **options):
    return configure(EngineArgs(str(folder), dtype="float32", speculative_config=config, **options))


@pytest.mark.parametrize("options", [{}, {"load_format": "dummy"}], ids=str)
def test_the_plan_counts_it_only_where_it_is_loaded(options):
    default, mtp, ngram, off = (planned(DENSE.model, own, **options) for own in (None, MTP, {"method": "ngram"}, False))
    tensors = load_file(DENSE.model / "model.safetensors")
    # Matrices stay in 16 bits. Those of the keys and the values are held a second time, apart from the queries'.
    sizes = {name: own.numel() * (2 if own.ndim > 1 else 4) for name, own in tensors.items() if "mtp." in name}
    added = sum(size * (1 + ("k_proj" in name or "v_proj" in name)) for name, size in sizes.items())
    assert default.plan.weight_bytes == mtp.plan.weight_bytes == off.plan.weight_bytes + added
    assert ngram.plan.weight_bytes == off.plan.weight_bytes
    assert mtp.sizing.cache.token_bytes == off.sizing.cache.token_bytes * 3 // 2


def test_without_a_head_only_asking_for_it_is_an_error(tmp_path):
    folder = changed(tmp_path, lambda tensors: {name: own for name, own in tensors.items() if "mtp." not in name})
    assert planned(folder, None).plan.weight_bytes == planned(DENSE.model, False).plan.weight_bytes
    for model in (folder, pack("qwen2-vl").model):
        with pytest.raises(InputError, match="has no drafting head"):
            LLM(str(model), speculative_config=MTP)


def test_a_misshapen_head_is_left_out_unless_it_is_asked_for(tmp_path, caplog):
    folder = changed(tmp_path, lambda tensors: tensors | {"mtp.norm.weight": torch.ones(5)})
    assert planned(folder, None).plan.weight_bytes == planned(DENSE.model, False).plan.weight_bytes
    assert "drafting head is left out" in caplog.text
    with pytest.raises(CheckpointError, match=r"mtp.norm.weight is \[5\]"):
        planned(folder, MTP)


def test_a_head_needs_attention_first_and_no_other_state():
    family = planned(DENSE.model, None).family
    head, (net, _) = family.drafting_head, family.decoder.layers[0]
    for layer in ((), (net,), (*head.layer, net)):
        with pytest.raises(CheckpointError, match="drafting head's layer"):
            replace(head, layer=layer)


@pytest.mark.parametrize(
    ("name", "cost"),
    # In millions of weights: the head's own, the vocabulary's, and those of the layers that one token reads.
    [("qwen3.5", (20.4 + 254) / (498 + 254)), pytest.param("qwen3.5-moe", (64.5 + 509) / (2438 + 509), marks=thorough)],
)
def test_a_published_heads_cost_is_its_share_of_the_weights_that_are_read(name, cost):
    config = configure(EngineArgs(str(published(name)), memory="100GiB", dtype="bfloat16"), needs_weights=False)
    formats = Formats(config.family.decoder, torch.bfloat16, None)
    assert config.blueprint.drafting_cost(formats) == pytest.approx(cost, rel=0.01)
