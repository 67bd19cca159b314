from calfuse.datasets.visits import session_date


def test_a_date_that_could_be_two_days_is_left_out_with_a_warning(tmp_path, caplog):
    (folder := tmp_path / "sub-1").mkdir()
    (folder / "sub-1_sessions.tsv").write_text("session_id\tacq_time\nses-a\t2020-03-14T10:00:00\nses-b\t01/02/2021\n")
    assert [session_date(folder / "scan.nii", "sub-1", session) for session in "ab"] == ["2020-03-14", ""]
    assert "'01/02/2021', which is left out" in caplog.text
