"""Keeps a headless Chromium and torch loaded, and tells what they do in this clone."""

import inspect
import json
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

PAGE = "<p id=out></p><script>out.textContent = 'visit ' + (localStorage.n = +(localStorage.n || 0) + 1)</script>"


def start_browser():
    from selenium import webdriver
    from selenium.webdriver.chrome.service import Service

    options = webdriver.ChromeOptions()
    # The full browser can keep drawing frames as it starts, until one emulated CPU has time for nothing else.
    options.binary_location = "/usr/bin/chromium-headless-shell"
    for flag in "--headless", "--no-sandbox", "--disable-gpu":
        options.add_argument(flag)
    return webdriver.Chrome(service=Service("/usr/bin/chromedriver"), options=options)


def browse():
    browser.get("http://127.0.0.1:8000/page")
    return browser.find_element("id", "out").text


ROUTES = {
    "/browse": browse,
    "/draw": lambda: torch.rand(1).item(),
    "/seed": lambda: torch.manual_seed(42).initial_seed(),
    "/signature": lambda: f"{torch.seed.__name__}{inspect.signature(torch.seed)}",
}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = PAGE if self.path == "/page" else json.dumps(ROUTES.get(self.path, dict)())
        self.send_response(200)
        self.send_header("Content-Type", "text/html")
        self.end_headers()
        self.wfile.write(body.encode())


if sys.argv[1] == "browser":
    browser = start_browser()
else:
    import torch

    if sys.argv[1] == "seeded torch":
        torch.manual_seed(42)
ThreadingHTTPServer(("", 8000), Handler).serve_forever()
