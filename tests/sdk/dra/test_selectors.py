"""Tests the CEL of device selectors: what it gives, what is refused, and what it may cost."""

import pytest

from hyperfed.dra.cel.selector import SelectorError, UnsupportedError, compile_selector
from hyperfed.manifests.objects.device_requests import DeviceClaim, check_devices
from hyperfed.manifests.validation.report import Report
from hyperfed.manifests.validation.structure import validate

DEVICE = {
    "driver": "d",
    "attributes": {"d/name": "H100 SXM", "d/cores": 4, "d/cc": {"version": "9.0.0"}, "e/ok": True},
    "capacity": {"d/memory": "80Gi"},
}
A, MEMORY = "device.attributes['d']", "device.capacity['d'].memory"


@pytest.mark.parametrize(
    "expression",
    [
        f"device.driver == 'd' && {A}.cores > 3 && device.attributes['e'].ok",
        f"{MEMORY}.compareTo(quantity('70Gi')) >= 0 && {MEMORY}.isLessThan(quantity('1Ti'))",
        f"{MEMORY} == quantity('81920Mi')",
        f"{MEMORY}.sub(quantity('80Gi')).add(2).asInteger() == 2",
        f"{A}.cc.isGreaterThan(semver('9.0.0-rc.1')) && {A}.cc == semver('v9', true)",
        f"{A}.cc.major() == 9 && !isSemver('9.0') && isQuantity('1k')",
        "semver('1.0.0-2').isLessThan(semver('1.0.0-10'))",
        f"{A}.name.lowerAscii().matches('^h[0-9]{{3}} ') && {A}.name.split(' ')[1] == 'SXM'",
        f"cel.bind(a, {A}, a.cores == 4 && has(a.name) && !has(a.other))",
        "cel.bind(d, device, d.driver == 'd')",
        f"{A}.?other.orValue(true) && !{A}[?'other'].hasValue()",
        "!has(device.attributes['x'].name) && !('x' in device.attributes)",
        "device.attributes.size() == 2 && device.attributes.all(d, d in ['d', 'e'])",
        "device.attributes.exists(d, device.attributes[d].exists(n, n == 'ok'))",
        f"['A100', 'H100'].exists(model, {A}.name.contains(model))",
        f"{A}.other == 1 || true",
    ],
)
def test_true_selectors(expression):
    assert compile_selector(expression).evaluate(DEVICE) is True
    assert compile_selector(f"!({expression})").evaluate(DEVICE) is False


@pytest.mark.parametrize(
    ("expression", "error"),
    [
        (f"{A}.other == 1", "other"),
        (f"{A}.cores", "not true or false"),
        (f"{A}.cc.isLessThan(semver('9.0'))", "'9.0' is not a version"),
        (f"{A}.cc.isLessThan(quantity('9'))", "two quantities"),
        (f"{A}.name > 3", "overload"),
        (f"{A}.name.major() > 3", "major"),
    ],
)
def test_an_error_is_neither_true_nor_false(expression, error):
    assert error in compile_selector(expression).evaluate(DEVICE)


def doubling(start, step, times=10):
    binds = "".join(f"cel.bind(v{n + 1}, {step.replace('X', f'v{n}')}, " for n in range(times))
    return f"cel.bind(v0, {start}, {binds}v{times} == v{times}{')' * (times + 1)}"


@pytest.mark.parametrize(
    ("expression", "fault"),
    [
        ("true &&\n  device.driver = 'd'", "line 2, column 17"),
        (f"{MEMORY} >= quantity('1')", "compare as in"),
        (f"{MEMORY}.compareTo('70Gi') > 0", "no matching overload for 'compareTo'"),
        ("device.name == 'd'", "no field name"),
        ("device.driver", "must give true or false"),
        ("'x' == '" + "x" * 11000 + "'", "longer than"),
        (doubling("'abcdefgh'", "X + X + X + X + X"), "could cost"),
        (doubling("[1]", "[X, X, X, X, X, X]"), "could cost"),
        (doubling("'abcdefgh'", "X.replace('', X)", 4), "could cost"),
        (doubling("[1, 2, 3, 4, 5, 6, 7, 8]", "X.map(i, X)", 6), "could cost"),
        (f"{A}.all(a, {A}.all(b, {A}.all(c, {A}.all(d, true))))", "could cost"),
        (f"{A}.all(a, a.matches('(\\\\pL{{30}}){{30}}'))", "could cost"),
    ],
    ids=lambda text: text[:30],
)
def test_faults_and_costly_selectors_are_refused(expression, fault):
    with pytest.raises(SelectorError, match=fault) as caught:
        compile_selector(expression)
    assert not isinstance(caught.value, UnsupportedError)


@pytest.mark.parametrize(
    "expression",
    ["sets.contains([1], [1])", "[1].all(i, v, v > i)", "1 < 2.0", "'%.9f'.format([1.0]) == ''"],
)
def test_what_only_kubernetes_can_run_is_no_fault(expression):
    with pytest.raises(UnsupportedError):
        compile_selector(expression)


def problems(*requests, version="v1", **more):
    devices, report = {"requests": list(requests), **more}, Report()
    validate(DeviceClaim, devices, report)
    check_devices(devices, "", f"resource.k8s.io/{version}", report)
    return "\n".join(f"{p.path}: {p.message}" for p in (*report.errors, *report.warnings))


def exactly(**fields):
    return {"name": "gpu", "exactly": {"deviceClassName": "gpu", **fields}}


def test_a_claim_is_checked_in_the_form_of_its_version():
    inline = {"name": "gpu", "deviceClassName": "gpu"}
    assert problems(exactly(count=8)) == problems(inline, version="v1beta1") == ""
    assert "belongs under exactly" in problems(inline)
    assert "not a field in v1beta1" in problems(exactly(), version="v1beta1")
    assert "either exactly or firstAvailable" in problems({"name": "gpu"})
    assert "at most 32" in problems(exactly(count=33))
    assert "used twice" in problems(exactly(), exactly())
    constraint = {"requests": ["nic"], "matchAttribute": "numa"}
    assert problems(exactly(), constraints=[constraint]).splitlines() == [
        "constraints[0].requests[0]: there is no request 'nic'",
        "constraints[0].matchAttribute: 'numa' must have a domain",
    ]
    found = problems(exactly(selectors=[{"cel": {"expression": "1 +"}}]))
    assert found.startswith("requests[0].exactly.selectors[0].cel.expression: doesn't compile at")
