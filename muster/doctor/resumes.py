"""Checks that a stream which is cut goes on to the answer that it would have had."""

from msgspec.structs import replace

from muster.doctor.answers import Answer, Failure
from muster.doctor.client import CONFIRMATIONS, RouteClient
from muster.doctor.cutter import Cutter, cutter_before
from muster.doctor.findings import Finding, Problem, advice, fault, ok, skipped, together
from muster.doctor.private_proxy import Access, private_proxy
from muster.doctor.prompts import story
from proxy.routing.settings import RoutingSettings

MAX_PROMPTS = 2 * CONFIRMATIONS  # Some answers end before they can be cut.

_DECLINED = "cannot be resumed"  # In a proxy's error, when it knows that it could go wrong.


async def check_resume(route: RouteClient, access: Access, routing: RoutingSettings) -> Finding:
    """Raises `Failure` if a stream fails that was not cut."""
    *prefill, decode = route.workers
    forms = (True,) if route.chats_only else (False, True)
    async with cutter_before(decode.url) as cutter:
        workers = [*prefill, replace(decode, url=cutter.url)]
        workers = [replace(worker, feed_url=None) for worker in workers]
        async with private_proxy(workers, access, routing, resumes=True) as proxy:
            client = RouteClient(proxy, workers)
            findings = [await _check_form(client, cutter, chat=chat) for chat in forms]
    return together(*findings)


async def _check_form(client: RouteClient, cutter: Cutter, *, chat: bool) -> Finding:
    kind, differences = "chat" if chat else "completion", 0
    for _ in range(MAX_PROMPTS):
        prompt = story()
        try:
            whole = await client.ask(prompt, chat=chat, stream=True)
        except Failure as failure:
            if not (chat and failure.is_refusal):
                raise
            return skipped("It refuses chats.")
        if whole.is_parsed:
            return skipped("Chats are not resumed while the engine parses their reasoning.")
        cutter.arm()
        try:
            resumed = await client.ask(prompt, chat=chat, stream=True)
        except Failure as failure:
            if not cutter.has_cut:
                raise
            expected = _DECLINED in str(failure) or not client.workers[0].engine.can.take_token_ids
            detail = f"A cut {kind} ended with an error: {failure}"
            return (advice if expected else fault)(Problem.NOT_RESUMED, detail)
        if not cutter.has_cut:
            continue
        if _same(whole, resumed):
            return ok(f"A cut {kind} went on unchanged.")
        differences += 1
        if differences == CONFIRMATIONS:
            return fault(
                Problem.NOT_RESUMED,
                f"{differences} cut {kind}s in a row went on to another answer, "
                f"such as {resumed.text!r:.80} in place of {whole.text!r:.80}.",
            )
    return skipped(f"Too few {kind}s came in enough pieces to be cut.")


def _same(whole: Answer, resumed: Answer) -> bool:
    """Another prompt can give the same few tokens, so its length counts too."""
    lengths = {whole.prompt_tokens, resumed.prompt_tokens} - {None}
    return whole.text == resumed.text and len(lengths) <= 1
