from calfuse.scans.catalog.bids import bids_date


def test_a_date_that_could_be_two_days_is_left_out_with_a_warning(tmp_path, caplog):
    (folder := tmp_path / "sub-1").mkdir()
    (folder / "sub-1_sessions.tsv").write_text("session_id\tacq_time\nses-a\t2020-03-14T10:00:00\nses-b\t01/02/2021\n")
    scans = [folder / f"ses-{session}" / "anat" / f"sub-1_ses-{session}_T1w.nii" for session in "ab"]
    assert [bids_date(scan) for scan in scans] == ["2020-03-14", ""]
    assert "'01/02/2021', which is left out" in caplog.text
