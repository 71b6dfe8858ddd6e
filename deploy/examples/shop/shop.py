"""The example's API. `serve` takes and lists orders, and `migrate` updates the database."""

import json
import os
import sys
import time
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from pg8000.native import Connection, Error

LONGEST_ITEM = 1000
DATABASE_WAIT_SECONDS = 240


def connect() -> Connection:
    settings = os.environ
    return Connection(
        settings["PGUSER"], settings["PGHOST"], password=settings["PGPASSWORD"], timeout=5
    )


def wait_for_database() -> Connection:
    """On the first apply, the database starts at the same time."""
    deadline = time.monotonic() + DATABASE_WAIT_SECONDS
    while True:
        try:
            return connect()
        except (Error, OSError) as error:
            if time.monotonic() > deadline:
                raise
            print(f"waiting for the database: {error}")
            time.sleep(1)


def migrate() -> None:
    """Apply the new files in one transaction, so that a failure changes nothing."""
    with wait_for_database() as database:
        database.run("begin")
        database.run("create table if not exists migrations (name text primary key)")
        applied = {name for (name,) in database.run("select name from migrations")}
        for file in sorted(Path("migrations").glob("*.sql")):
            if file.name not in applied:
                print(f"applying {file.name}")
                database.run(file.read_text())
                database.run("insert into migrations values (:name)", name=file.name)
        database.run("commit")


class Api(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        if self.path == "/healthz":
            self.answer(HTTPStatus.OK, "ok")
        else:
            self.query(HTTPStatus.OK, "select item from orders order by id")

    def do_POST(self) -> None:
        length = min(int(self.headers.get("Content-Length", 0)), LONGEST_ITEM)
        insert = "insert into orders (item) values (:item) returning id"
        self.query(HTTPStatus.CREATED, insert, item=self.rfile.read(length).decode())

    def query(self, success: HTTPStatus, statement: str, **values: str) -> None:
        try:
            with connect() as database:
                rows = database.run(statement, **values)
        except (Error, OSError) as error:
            self.log_error("%s", error)
            self.answer(HTTPStatus.SERVICE_UNAVAILABLE, "the database is not available")
        else:
            self.answer(success, [value for (value,) in rows])

    def answer(self, status: HTTPStatus, value: object) -> None:
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(value).encode())


if __name__ == "__main__":
    if sys.argv[1:] == ["migrate"]:
        migrate()
    else:
        ThreadingHTTPServer(("", 8080), Api).serve_forever()
