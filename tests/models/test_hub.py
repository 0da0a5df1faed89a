import http.server
import threading

import pytest

import workbench as wb


class NoSuchModel(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(404)
        self.send_header("X-Error-Code", "RepoNotFound")
        self.end_headers()


def test_a_wrong_name(tmp_path, monkeypatch):
    with http.server.HTTPServer(("127.0.0.1", 0), NoSuchModel) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{hub.server_port}")
        with pytest.raises(wb.WorkbenchError, match="Check the spelling"):
            wb.Workbench("nobody/nothing", workspace=tmp_path).run()
        hub.shutdown()


def test_no_network(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with pytest.raises(wb.WorkbenchError, match="Check the network"):
        wb.Workbench("nobody/nothing", workspace=tmp_path).run()


@pytest.mark.parametrize(("name", "message"), [("./absent", "no folder"), ("two words", "neither a folder")])
def test_neither_folder_nor_name(open_bench, name, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        open_bench(name).run()
