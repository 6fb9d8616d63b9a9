"""A back end that has an agent fix a customer's repository, and pushes the result as a branch.

It speaks only REST, and nobody is attached while the agent works. docs/rest.md has the gateway's
settings for it. It needs `pip install httpx standardwebhooks`, and these variables:

    ACPGATE_URL     the gateway
    ACPGATE_TOKEN   a token with the scope tenant:admin, since it sets the tenant's webhook
    GIT_TOKEN       the customer's token for the git host
"""

import argparse
import os
import queue
import sys
import threading
import uuid
from http.server import BaseHTTPRequestHandler, HTTPServer
from typing import Any

import httpx
from standardwebhooks import Webhook, WebhookVerificationError

INSTRUCTIONS = "Change as little as you can. Do not commit; that is done for you."
PUSH = 'git switch -q -c "$1" && git add -A && git commit -q -m "$2" && git push -q origin "$1"'
PATIENCE_SECONDS = 1800


class Gateway:
    def __init__(self) -> None:
        self.http = httpx.Client(
            base_url=os.environ["ACPGATE_URL"],
            headers={"authorization": f"Bearer {os.environ['ACPGATE_TOKEN']}"},
            timeout=PATIENCE_SECONDS,
        )

    def call(self, method: str, path: str, body: object = None, key: str = "") -> Any:
        headers = {"idempotency-key": key} if key else {}
        response = self.http.request(method, path, json=body, headers=headers)
        if response.is_error:
            sys.exit(f"{method} {path}: {response.json()['detail']}")
        return response.json() if response.content else None


def listen(gateway: Gateway, tenant: str) -> queue.Queue[Any]:
    """Makes this process the tenant's webhook. A real back end does that once, for all its jobs."""
    events: queue.Queue[Any] = queue.Queue()

    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            body = self.rfile.read(int(self.headers["content-length"]))
            try:
                events.put(Webhook(secret).verify(body, dict(self.headers)))
                self.send_response(204)
            except WebhookVerificationError:
                self.send_response(400)
            self.end_headers()

    server = HTTPServer(("127.0.0.1", 0), Receiver)
    url = f"http://127.0.0.1:{server.server_port}"
    secret: str = gateway.call("PUT", f"/v1/tenants/{tenant}/webhook", {"url": url})[
        "secret"
    ]
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return events


def answer_questions(gateway: Gateway, session: str) -> None:
    """The agent may edit files, and nothing else that it would have to ask for."""
    for question in gateway.call("GET", f"{session}/permissions")["items"]:
        is_edit = question["toolCall"].get("kind") == "edit"
        gateway.call(
            "POST", f"{session}/permissions/{question['id']}", {"allow": is_edit}
        )


def run(gateway: Gateway, session: str, command: list[str]) -> None:
    ran = gateway.call("POST", f"{session}/exec", {"command": command})
    if ran["exitCode"] != 0:
        sys.exit(f"{command} failed:\n{ran['stdout']}{ran['stderr']}")


def fix(gateway: Gateway, job: argparse.Namespace) -> None:
    events, job_id = listen(gateway, job.tenant), str(uuid.uuid4())
    setup = {
        "agent": job.agent,
        "git": {"url": job.repository, "author": "Fixer <fixer@example.com>"},
        "credentials": {"git": os.environ["GIT_TOKEN"]},
        "setup": job.setup,
        "instructions": INSTRUCTIONS,
        "metadata": {"job": job_id},
    }
    created = gateway.call("POST", "/v1/sessions", setup, key=job_id)
    session = f"/v1/sessions/{created['id']}"
    print(f"Cloned at {created['baseCommit']}")

    turn = gateway.call("POST", f"{session}/prompts", {"text": job.task}, key=job_id)
    # An event may come twice or late, so it only says when to look.
    while turn["state"] != "ended":
        event = events.get(timeout=PATIENCE_SECONDS)
        if event["data"]["metadata"].get("job") == job_id:
            print(f"Webhook: {event['type']}")
            answer_questions(gateway, session)
            if event["type"] == "turn.ended":
                turn = gateway.call("GET", f"{session}/turns/{turn['id']}")
    if turn["stopReason"] != "end_turn":
        sys.exit(f"The agent did not finish: {turn['error'] or turn['stopReason']}")
    print(
        f"The agent used {turn['usage']['outputTokens']} output tokens, and said {turn['text']!r}"
    )

    run(gateway, session, ["sh", "-c", job.test])
    run(gateway, session, ["sh", "-c", PUSH, "sh", job.branch, job.task])
    print(f"Pushed {job.branch}")
    gateway.call("DELETE", session)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Has an agent fix a repository.")
    parser.add_argument("repository", help="its https:// URL")
    parser.add_argument("task", help="what the agent is to do")
    parser.add_argument("--tenant", required=True, help="the tenant of the token")
    parser.add_argument(
        "--test", required=True, help="a command that must pass before the push"
    )
    parser.add_argument("--setup", help="a command to run before the agent begins")
    parser.add_argument("--agent", default="claude")
    parser.add_argument("--branch", default="agent-fix")
    gateway, job = Gateway(), parser.parse_args()
    try:
        fix(gateway, job)
    finally:
        gateway.call("DELETE", f"/v1/tenants/{job.tenant}/webhook")
