"""Many clients put questions to a served agent at once."""

import asyncio
import time

import aiohttp


async def ask(url: str, questions: list[str], clients: int) -> tuple[list[str], list[float]]:
    """Returns each question's reply, and how many seconds it took."""
    waiting, found = iter(enumerate(questions)), {}

    async def client(session: aiohttp.ClientSession) -> None:
        for number, question in waiting:
            start, body = time.perf_counter(), {"model": "agent", "messages": [{"role": "user", "content": question}]}
            async with session.post(f"{url}/chat/completions", json=body, raise_for_status=True) as reply:
                found[number] = (await reply.json())["choices"][0]["message"]["content"], time.perf_counter() - start

    async with aiohttp.ClientSession() as session:
        await asyncio.gather(*(client(session) for _ in range(clients)))
    return [found[n][0] for n in sorted(found)], [seconds for _, seconds in found.values()]
