"""When an installed Mesos lab is built again."""

import shutil

from executor.simulator.mesos import lab


def test_a_lab_is_built_again_only_when_its_sources_change(tmp_path, monkeypatch):
    sources, builds = shutil.copytree(lab._HERE, tmp_path / "sources"), []
    monkeypatch.setattr(lab, "_HERE", sources)
    monkeypatch.setattr(lab, "_build", builds.append)
    lab.install(prefix := tmp_path / "lab"), lab.install(prefix)
    assert builds == [prefix]
    (sources / "main.cpp").write_text("// Changed.")
    assert lab.install(prefix) == prefix / "bin" and builds == [prefix, prefix]
