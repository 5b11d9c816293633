"""Clients that chat, each on a thread of its own. Any pod may get any turn."""

import json
import random
import time
import urllib.error
from dataclasses import dataclass, field
from typing import NamedTuple

from harness.engine.nursery import post_completion, prompt
from tests.storm import loras

_OPENINGS = 6  # system prompts, which many chats share
_LORA_SHARE = 0.5  # of the chats, in a round that has adapters
_FOR_DECODE = {"do_remote_decode": True, "do_remote_prefill": False}


class Answer(NamedTuple):
    prompt: list
    asked: int  # tokens; the answer is shorter if its client hung up, or a route aborted it
    tokens: list
    logprobs: list
    cached: int | None  # None if the answer did not get as far as saying so
    variant: loras.Variant | None = None


@dataclass
class Record:
    answers: list = field(default_factory=list)
    questions: list = field(default_factory=list)  # every (adapter, prompt, length) that an engine may have worked on
    during_changes: list = field(default_factory=list)  # answers of an adapter whose version is not known
    failures: list = field(default_factory=list)


class Unanswered(Exception):
    pass


class Unloaded(Unanswered):
    pass


class Client:
    def __init__(self, number, pods, record):
        self._random = random.Random(f"{pods.plan.seed}/{number}")
        self._pods, self._model, self._record = pods, pods.plan.model, record
        self._chat, self._again = [], None
        self._lora = None  # the name of the chat's adapter
        self._lora_states = {}  # by each pod of this turn, as the turn began

    def run(self, stop):
        while not stop.is_set():
            before = [pod.refusing for pod in self._pods.all]
            try:
                self._turn()
            except (Unanswered, OSError, ValueError) as error:
                now = [pod.refusing for pod in self._pods.all]
                may_refuse = now != before or any(count % 2 for count in now)
                excused = isinstance(error, Unloaded) or (isinstance(error, Unanswered) and may_refuse)
                if not excused:
                    self._record.failures.append(repr(error))
                time.sleep(0.2)

    def _turn(self):
        text, length = self._next_question()
        draw, pod, options = self._random.random(), self._random.choice(self._pods.all), {}
        involved = self._pods.all if self._pods.plan.split else [pod]
        self._lora_states = {each: each.volume.states[self._lora] for each in involved if self._lora}
        if self._pods.plan.split:
            prefill, pod = self._pods.all
            reply = self._ask(prefill, text, 1, kv_transfer_params=_FOR_DECODE)
            options["kv_transfer_params"] = reply["kv_transfer_params"]
            # Prefill still has requests from before a change. Decode's own cache may have what it pulled of those.
            if self._lora and reply["kv_transfer_params"].get("kvpool_origin") == "unknown":
                self._lora_states[prefill] = loras.State(None)
        elif draw > 0.92:  # vLLM allows no n > 1 at temperature 0, and no NIXL pull for several
            options |= {"n": 3, "temperature": 1, "top_k": 1}
        self._record.questions.append((self._lora, text, length))
        if draw < 0.1:
            self._hang_up_on(pod, text, length, **options)
        else:
            self._chat = text + self._ask(pod, text, length, **options)["choices"][0]["token_ids"]

    def _next_question(self):
        model, draw = self._model, self._random
        if question := self._again:
            self._again = None
            return question
        length = draw.randint(1, model.longest_answer if draw.random() < 0.12 else 8)
        message = prompt(draw.randint(1, model.block * 3 // 2), draw.random())
        if draw.random() < 0.3:  # so that the last step fills a block, and its save outlives the request
            message += prompt((1 - len(self._chat) - len(message) - length) % model.block, draw.random())
        if not self._chat or len(self._chat) + len(message) + length > model.longest_chat:
            self._lora = draw.choice(loras.NAMES) if model.has_loras and draw.random() < _LORA_SHARE else None
            opening = draw.randrange(_OPENINGS)
            self._chat = prompt(model.block * (1 + opening % 2), f"opening {opening}")
            return self._next_question()
        if draw.random() < 0.05:  # the user edits an earlier turn
            self._chat = self._chat[: draw.randint(1, len(self._chat))]
        if model.windowed and length > model.block:
            self._again = self._chat + message, draw.randint(1, 8)
        return self._chat + message, length

    def _ask(self, pod, text, length, **options):
        if self._pods.plan.split and length == 1:
            self._record.questions.append((self._lora, text, length))
        with self._post(pod, text, length, **options) as response:
            reply = json.load(response)
        cached = (reply["usage"].get("prompt_tokens_details") or {}).get("cached_tokens") or 0
        choices = [choice for choice in reply["choices"] if choice["token_ids"]]
        if options.get("kv_transfer_params") is not _FOR_DECODE:
            self._note(
                Answer(text, length, each["token_ids"], each["logprobs"]["token_logprobs"], cached) for each in choices
            )
        if [len(choice["token_ids"]) for choice in choices] != [length] * options.get("n", 1):
            raise Unanswered(f"cut short: {[choice['finish_reason'] for choice in reply['choices']]}")
        return reply

    def _hang_up_on(self, pod, text, length, **options):
        """Read a part of the stream, or leave while the request may still be waiting or loading."""
        tokens, logprobs, wanted = [], [], self._random.randrange(length)
        with self._post(pod, text, length, stream=True, **options) as response:
            while len(tokens) < wanted and (line := response.readline()):
                for choice in json.loads(line[5:]).get("choices", ()) if line.startswith(b"data: {") else ():
                    tokens += choice["token_ids"] or []
                    logprobs += choice["logprobs"]["token_logprobs"] if choice["token_ids"] else []
            if not wanted:
                time.sleep(self._random.uniform(0, 0.5))
        self._note([Answer(text, length, tokens, logprobs, None)])
        if len(tokens) < wanted:
            raise Unanswered("the stream ended early")

    def _note(self, answers):
        plan = self._pods.plan
        answers = [each for each in answers if each.tokens and not plan.vllm_is_wrong_after(each.prompt)]
        versions = {state.version for state in self._lora_states.values()}
        if self._lora is None:
            self._record.answers += answers
        elif len(versions) > 1 or self._lora_has_changed():
            self._record.during_changes += answers
        else:
            self._record.answers += [each._replace(variant=loras.Variant(self._lora, *versions)) for each in answers]

    def _lora_has_changed(self):
        states = self._lora_states.items()
        return any(state.version is None or state != pod.volume.states[self._lora] for pod, state in states)

    def _post(self, pod, text, length, **options):
        if pod is self._pods.all[0]:  # the one that schedules by priority
            options["priority"] = self._random.randrange(3)
        if self._lora:
            options["model"] = self._lora
        try:
            return post_completion(pod.server.port, text, length, logprobs=0, **options)
        except urllib.error.HTTPError as error:
            if error.code == 503:
                raise Unanswered("paused") from error
            if error.code == 404 and self._lora_has_changed():
                raise Unloaded from error
            raise ValueError(f"HTTP {error.code}: {error.read()[:300]}") from error
