"""Damage that no step looks at, since the steps have no budget for old KV bytes."""

from integrations.contract.driver import Ask


def test_the_exit_audit_finds_it_and_names_the_request(driver):
    with driver.running(options="kv_audit_bytes=0,sweep_bytes=0,recompute=0") as engine:
        neighbour, victim = engine.pair(2)
        engine.serve(Ask("neighbour", neighbour.prompt, 6), victim, bug="stray_write")  # the engine runs on
        assert engine.findings() == [("KV_CHANGED", "victim")]

        engine.serve(*engine.pair(2), bug="stray_write")  # and now it falls idle at once
        assert engine.findings() == [("KV_CHANGED", "victim")]


def test_a_sweep_finds_it_in_a_prefix_that_no_request_reads(driver):
    with driver.running(options="kv_audit_bytes=0,exit_audit=0,recompute=0") as engine:
        engine.serve(*engine.pair(2), bug="stray_write")
        assert set(engine.findings()) == {("KV_CHANGED", None)}
        assert (engine.totals()["exit_audits"], engine.totals().get("requests_recomputed", 0)) == (0, 0)
        assert any("exit_audit is off" in line for line in engine.events("attached")[0]["not_covered"])
