"""Print what decode checkpoints save and cost, on the tiny Mamba2 hybrid: `make bench-checkpoints`.

Each turn goes to the pod that did not serve the one before, and replays the whole chat. Every figure is a count.
"""

from harness.engine.hybrid_pods import Pods, held
from harness.engine.nursery import Answer, Engine, Nursery, prompt
from kvpool_cli.local.fleet import Fleet

CHATS, TURNS, MESSAGE_TOKENS, ANSWER_TOKENS = 4, 4, 40, 200
SETTINGS = {"0": 0, "2": 2, "all": 64}
# Afterwards, each chat branches off its last answer, so many tokens before the end.
BRANCHES = {"Late branch": 32, "Early branch": 128}


def ask_all(engine: Engine, texts: list[list[int]], count: int) -> tuple[list[Answer], int]:
    """Return the answers, and how many of the prompts' tokens were computed."""
    answers = [engine.collect(name) for name in [engine.submit(text, count) for text in texts]]
    return answers, sum(len(text) - answer.cached for text, answer in zip(texts, answers, strict=True))


def play(pods: Pods, engines: tuple[Engine, Engine]) -> list[int]:
    """Return the figures of one line of the table."""
    chats: list[list[int]] = [[] for _ in range(CHATS)]
    prefilled = 0
    for turn in range(TURNS):
        chats = [chat + prompt(MESSAGE_TOKENS, seed=100 * number + turn) for number, chat in enumerate(chats)]
        answers, computed = ask_all(engines[turn % 2], chats, ANSWER_TOKENS)
        chats = [chat + answer.tokens for chat, answer in zip(chats, answers, strict=True)]
        prefilled += computed
    figures = [prefilled - CHATS * TURNS * MESSAGE_TOKENS, held(pods.here, "bytes") + held(pods.there, "bytes")]
    for back in BRANCHES.values():
        branches = [chat[:-back] + prompt(MESSAGE_TOKENS, seed=back) for chat in chats]
        figures.append(ask_all(engines[TURNS % 2], branches, 1)[1] - CHATS * MESSAGE_TOKENS)
    return figures


def main() -> None:
    print("| Checkpoints kept | Tokens recomputed | Bytes held |", " | ".join(BRANCHES), "|")
    with Nursery() as nursery, Fleet() as fleet:
        pods = Pods(fleet)
        for name, keep in SETTINGS.items():
            first, second = pods.start_engines(nursery, "mamba2", keep=keep)
            with first, second:
                pods.begin()
                print(f"| {name} |", " | ".join(f"{figure:,}" for figure in play(pods, (first, second))), "|")


if __name__ == "__main__":
    main()
