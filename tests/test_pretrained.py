import pytest

import workbench as wb


@pytest.mark.pretrained
def test_int8_on_the_default_model(tmp_path, capfd):
    run = wb.Workbench(workspace=tmp_path, threads=2).run(wb.Recipe(quantize="int8-dynamic"))
    assert run.ok
    assert run.size.original / run.size_bytes > 3.9
    assert run.quality.baseline > 75
    assert run.quality.agreement > 97
    assert "6 of 6 attention blocks were simplified" in run.findings[0].message
    assert capfd.readouterr() == ("", "")
