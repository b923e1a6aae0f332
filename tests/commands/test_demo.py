import pytest

from da_det import SetupError, demo


def test_repeated_demo_preserves_files_in_the_run_directory(tmp_path, monkeypatch):
    monkeypatch.setattr("da_det.commands.demo.adapt", lambda **arguments: arguments)
    labels_path = demo(tmp_path)["output"] / "to_label" / "corrected.json"
    labels_path.parent.mkdir(parents=True)
    labels_path.write_text("user")
    demo(tmp_path)
    assert labels_path.read_text() == "user"


def test_existing_image_directory_is_rejected(tmp_path):
    (tmp_path / "images").mkdir()
    (tmp_path / "images" / "photo.png").touch()
    with pytest.raises(SetupError, match="images exists already"):
        demo(tmp_path)
