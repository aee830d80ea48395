"""Total tokens a second of one client and of sixteen, against a running `podtune serve`.

python benchmarks/serve.py http://127.0.0.1:8000
"""

import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import openai

TOPICS = [f"{count} {thing}" for count in ("two", "ten") for thing in ("cats", "bees", "maps", "kings")]
TOPICS += [f"the year {year}" for year in range(1500, 2300, 100)]


def main(url: str) -> None:
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="unused")

    def ask(topic: str) -> tuple[str | None, int]:
        messages = [{"role": "user", "content": f"Write a long story about {topic}."}]
        answer = client.chat.completions.create(model="any", messages=messages, temperature=0, max_tokens=64)
        return answer.choices[0].message.content, answer.usage.completion_tokens

    def timed(clients: int) -> tuple[list[str | None], float]:
        start = time.perf_counter()
        with ThreadPoolExecutor(clients) as pool:
            texts, counts = zip(*pool.map(ask, TOPICS), strict=True)
        return list(texts), sum(counts) / (time.perf_counter() - start)

    ask(TOPICS[0])  # These two compile every shape.
    timed(16)
    (alone, single), (together, many) = timed(1), timed(16)
    same = sum(a == b for a, b in zip(alone, together, strict=True))
    print(json.dumps({"one_client": single, "sixteen_clients": many, "ratio": many / single, "same_answers": same}))


if __name__ == "__main__":
    main(sys.argv[1])
