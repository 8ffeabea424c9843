def test_each_invalid_body_is_named_with_its_reason(cli):
    lines = [
        b'{"job":"urn:x","data":{}}',
        b'{"data":{}}',
        b"",
        b'{"job":"urn:x","data":[]}',
        b'{"job":"urn:x","meta":{"schema_version":2}}',
        b"\xff",
    ]
    (cli.folder / "f").write_bytes(b"\n".join(lines))
    verdict = cli.json("validate", "f", status=1)
    assert (verdict["valid"], verdict["invalid"]) == (1, 4)
    causes = {2: "no URN", 4: "PHP", 5: "version 2", 6: "UTF-8"}
    assert all(causes[it["line"]] in it["problem"] for it in verdict["problems"])


def test_an_indented_envelope_is_one_body(cli):
    done = cli.run("validate", "-", input='{\n  "job": "urn:x"\n}\n')
    assert done.stdout == "1 valid, 0 invalid\n"
    assert not list(cli.folder.iterdir())


def test_a_broken_array_is_invalid(cli):
    assert "line 2" in cli.run("validate", "-", input='[{"job":"urn:x"},\n{', status=1).stdout


def test_an_empty_file_is_not_valid(cli):
    assert "no bodies" in cli.run("validate", "-", input="\n", status=1).stderr
