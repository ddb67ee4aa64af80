def test_top_samples_by_itself_and_changes_nothing(lab, vnuioa, web):
    masks = web.masks()
    lines = vnuioa("top --batch").stdout.splitlines()
    assert "no daemon: sampling" in lines[0]
    assert [line for line in lines if line[2:].startswith("web ") and " pf1 " in line]
    assert web.masks() == masks
    assert lab.out("find /run/vnuioa /var/lib/vnuioa -type f 2>/dev/null || true") == ""
