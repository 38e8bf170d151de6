"""`gradkeel validate` and `render`, and what a job file means, beside the real kubectl."""

import json
import re
import subprocess
import textwrap

import pytest
import yaml

from support.bad_jobs import BAD_JOBS, BAD_ON_A_CLUSTER, BAD_PODS, GOOD_JOBS
from support.jobs import ROOT, gradkeel, job, write

JOB = """\
apiVersion: gradkeel.io/v1alpha1
kind: TrainingJob
metadata:
  name: job
spec:
  workers:
    - cpuRanks: 2
  template:
    spec:
      containers:
        - name: trainer
          image: mine
          command: [sh, -c]
          args:
            - |
              echo caf\u00e9
              echo done
"""
JSON = json.dumps(yaml.safe_load(JOB), indent="\t")
OTHER = "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: settings}\n"


def with_field(value):
    """The job with a field that passes through to its pod. The value starts on line 18."""
    return JOB + textwrap.indent(f"later: {value}", 6 * " ") + "\n"


def encoded(text):
    return text if isinstance(text, bytes) else text.encode()


def as_kubectl_reads(text):
    command = [
        "kubectl",
        "--kubeconfig",
        "/dev/null",
        "patch",
        "--local",
        "--type",
        "merge",
        "--patch",
        "{}",
        "-o",
        "json",
        "-f",
        "-",
    ]
    return subprocess.run(command, input=encoded(text), capture_output=True)


def rendered(text, *flags):
    result = gradkeel("render", "-", "-o", "json", *flags, stdin=encoded(text))
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)["items"]


def refusal(text, command="validate"):
    result = gradkeel(command, "-", stdin=encoded(text))
    assert (result.returncode, result.stdout) == (2, ""), result.stderr
    return result.stderr


SAME = {
    "CRLF": JOB.replace("\n", "\r\n"),
    "CR": JOB.replace("\n", "\r"),
    "byte-order mark": "\ufeff" + JOB,
    "joined files": f"\ufeff{OTHER}---\n\ufeff{JOB}",
    "UTF-16": JOB.replace("\n", "\r\n").encode("utf-16"),
    "Latin-1 comment": b"# mod\xe8le\n" + JOB.encode(),
    "no last line end": JOB.rstrip(),
    "JSON": JSON,
    "JSON values in a row": json.dumps(yaml.safe_load(OTHER)) + JSON,
    "JSON surrogates": JSON.replace("done", r"\ud83d\ude00"),
    "JSON reals": JSON.replace('"cpuRanks": 2', '"cpuRanks": 2.0'),
    "JSON with a last comma": JSON.replace('"cpuRanks": 2', '"cpuRanks": 2,'),
    "other kinds": f"# all of it\n---\n{OTHER}--- # the job\n{JOB}---\n---\n{OTHER}...\n",
    "list": f"apiVersion: v1\nkind: List\nitems:\n-\n{textwrap.indent(OTHER, '  ')}-\n{textwrap.indent(JOB, '  ')}",
    "numbers": with_field("[1e3, 1e-4, 1.10, 0o17, 017, 018, -0b11, 0X1F, +1, 1_0, .5, 1., 1e18, -0.0, 1e21]"),
    "not numbers": with_field("[_1, 1:30, ._5, 1e, 0x, 1e999, 2001-01-01, 1.2.3, 400Mi, -u, --, =, <<]"),
    "words": with_field("[yes, No, y, OFF, tRUE, ~, Null, nULL, 'no', \"on\"]"),
    "tags": with_field("[!!int '3', !!float 3, !!bool yes, !mine 3, ! 3, !!str 5, !!str null]"),
    "keys": with_field("{y: a, 1.0: b, 1.5: c, 010: d, '<<': e, '': f}"),
    "merges": with_field("[&a {p: 1, q: 1}, &b {q: 2}, {<<: *a, q: 3}, {<<: [*a, *b]}, {<<: *a, <<: *b}]"),
    "merge after other keys": with_field("[&a {p: 1}, {q: 2, <<: *a}]"),
    "tabs where they may be": with_field('\t[1,\n\t2]\t# why\nmake: |\n  all:\n  \techo\nq: "a\n \tb"'),
    "folded text": with_field(">-\n  a\n  b\n\n  c\nkept: |+\n  a\n\n"),
}


@pytest.mark.parametrize("text", SAME.values(), ids=SAME)
def test_a_file_means_what_it_means_to_kubectl(text):
    reference = as_kubectl_reads(text)
    assert reference.returncode == 0, reference.stderr
    assert rendered(text) == rendered(reference.stdout)


# kubectl refuses these too.
BROKEN = {
    "tab": (JOB.replace("  name: job", "\tname: job"), "line 4: is indented with a tab"),
    "tab after spaces": (JOB.replace("    - cpu", "  \t- cpu"), "line 7: is indented with a tab"),
    "tab on an empty line": (JOB.replace("spec:\n", "\t\nspec:\n", 1), "line 5: is indented with a tab"),
    "fence": (f"```yaml\n{JOB}```\n", "line 1: is a Markdown fence"),
    "open quote": (with_field("'a\nnext: b"), "line 18: a quote that opens here or below is never closed"),
    "open bracket": (with_field("[a, b"), "line 18: expected a comma, or the ]"),
    "no colon": (with_field("a\nnext"), "line 19: is not KEY: VALUE"),
    "colon in text": (with_field("echo a: b"), "line 18: a key cannot start here; check the indentation, or put a"),
    "empty entry": (with_field("[a,, b]"), "line 18: has a comma with no value before it"),
    "placeholder": (with_field("{{ .Values.image }}"), "line 18: a key must be text; fill in a {{ placeholder }}"),
    "merged list": (with_field("[&a [{p: 1}], {<<: *a}]"), "line 18: << takes no alias of a list"),
    "infinity": (with_field(".inf"), "line 18: .inf is a number to YAML"),
    "wrong tag": (with_field("!!int x"), 'line 18: "x" is not a !!int'),
    "star": (with_field("*.py"), "line 18: the alias has no anchor"),
    "backslash": (with_field(r'"C:\data"'), "line 18: unknown escape character: d; a backslash is plain in single"),
    "colour codes": (with_field("\x1b[0m"), "line 18: has an invisible control character"),
    "stray separator": (JOB + "---\n  suspend: true\n", "line 19: this document has no kind"),
    "long separator": (f"{OTHER}-----\n{JOB}", "line 4: only a comment may follow ---"),
    "JSON comment": (JSON.replace("\n", "\n// why\n", 1), "line 2: // starts no comment"),
}

# kubectl reads these, but not as their writer meant them.
SURPRISING = {
    "duplicate key": (
        JOB + "metadata: {name: other}\n",
        'line 18: the key "metadata" appears twice, here and on line 3',
    ),
    "duplicate JSON key": (JSON.replace('"kind"', '"kind": "Job",\n"kind"'), 'line 4: the key "kind" appears twice'),
    "merge that overrides": (with_field("[&a {p: 1}, {p: 2, <<: *a}]"), 'line 18: << comes after "p"'),
    "dropped document": (f"{OTHER}...\n{JOB}", "line 5: is outside the document above"),
    "Latin-1": (JOB.encode("latin-1"), "line 15: is not UTF-8"),
    "no-break spaces": (JOB.replace("  name", "\xa0\xa0name", 1), "line 4: is indented with a no-break space"),
    "Norway": (
        JOB.replace("[sh, -c]", "[sh, no]"),
        "line 13: spec.template.spec.containers[0].command[1]: must be text",
    ),
}


@pytest.mark.parametrize("name", [*BROKEN, *SURPRISING])
def test_any_other_file_is_refused_with_its_line_and_cause(name):
    text, cause = {**BROKEN, **SURPRISING}[name]
    assert cause in refusal(text)
    assert (as_kubectl_reads(text).returncode == 0) == (name in SURPRISING)


@pytest.mark.parametrize("command", ["run", "validate", "render"])
def test_a_misspelt_field_gets_its_line_and_the_nearest_name(command):
    text = JOB.replace("cpuRanks", "cpu_rank").replace("image:", "imagePulPolicy: Never\n          image:")
    message = refusal(text.replace("\n", "\r\n"), command)
    assert "line 7: spec.workers[0].cpu_rank: unknown field; did you mean cpuRanks?" in message
    assert re.search(r"line 12: warning: \S+\.imagePulPolicy: .* did you mean imagePullPolicy\?", message)
    assert "line 10: spec.workers[0].cpuRank: unknown" in refusal(JSON.replace("cpuRanks", "cpuRank"), command)
    assert "line 2: kind: must be TrainingJob, not Trainingjob" in refusal(JOB.replace("Job", "job"), command)
    assert "line 4: metadata.name: must be" in refusal(JOB.replace("name: job", "name: My_Job"), command)


@pytest.mark.parametrize("command", ["run", "validate", "render"])
def test_a_misspelt_field_in_the_pod_template_is_only_a_warning(command):
    result = gradkeel(command, "-", stdin=JOB + "          volumes: []\n      nodeSelecter: {}\n      quantum: 1\n")
    assert result.returncode == 0, result.stderr
    misplaced, misspelt, unknown = re.findall("warning: standard input, (.*)", result.stderr)
    assert misplaced.startswith("line 18: spec.template.spec.containers[0].volumes: is a field of the pod")
    assert re.match(r"line 19: .* did you mean nodeSelector\?", misspelt)
    assert "spec.quantum: unknown field in Kubernetes 1.34; remove it, unless your cluster is newer" in unknown


@pytest.mark.parametrize(
    ("field", "said"),
    [
        ("volumes: [{name: a, persistentVolumeclaim: {claimName: b}}]", "did you mean persistentVolumeClaim?"),
        ("volumes: [{name: a, hostPath: null, path: /b}]", "check the indentation"),
        ("volumes: [{name: a, secret: {name: b}}]", "volumes[0].secret.name: unknown field"),
        ("securityContext: {runAsuser: 1}", "did you mean runAsUser?"),
        ("nodeSelector: {version: 1.10}", "must be text, in quotes; without them it is read as 1.1"),
    ],
)
def test_mistakes_deeper_in_the_pod_are_found(field, said):
    assert said in gradkeel("validate", "-", stdin=f"{JOB}      {field}\n").stderr


@pytest.mark.parametrize("command", ["run", "validate", "render"])
def test_a_setting_that_does_nothing_gets_one_warning_with_its_line(command):
    result = gradkeel(command, "-", stdin=JOB + "  gpuVisibility: own\n")
    assert result.returncode == 0, result.stderr
    (warning,) = re.findall("warning: (.*)", result.stderr)
    assert warning.startswith("standard input, line 18: spec.gpuVisibility: own has no effect, since CPU ranks")


@pytest.mark.parametrize(("allocation", "warned"), [("dra", []), ("devicePlugin", ["spec.sidecar.resources"])])
def test_warnings_follow_the_clusters_way_of_handing_out_gpus(allocation, warned):
    text = json.dumps(job(["true"], workers=[{"gpuCount": 1}], sidecar={"resources": {"limits": {"cpu": 2}}}))
    result = gradkeel("validate", "-", "-o", "json", "--gpu-allocation", allocation, stdin=text)
    (report,) = json.loads(result.stdout)["jobs"]
    assert (report["valid"], [each["message"].split(":")[0] for each in report["warnings"]]) == (True, warned)


def nested_aliases(seed, levels):
    return f"a0: &a0 {seed}\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(levels))


PAST_LIMITS = {
    "larger than 8 MiB": lambda: JOB + "#" * (8 << 20),
    "nested more than 100 deep": lambda: "a: " + "[" * (7 << 20),
    "more than a million values": lambda: nested_aliases("x", 40),
    "aliases repeat more than 8 MiB": lambda: nested_aliases("x" * (1 << 20), 15),
}


@pytest.mark.parametrize("limit", PAST_LIMITS)
def test_a_file_past_a_limit_is_refused_within_little_memory(limit):
    result = gradkeel("validate", "-", stdin=PAST_LIMITS[limit](), prefix=["prlimit", f"--data={200 << 20}"])
    assert result.returncode == 2
    assert limit in result.stderr


@pytest.mark.parametrize(("document", "path", "remedy"), BAD_JOBS + BAD_ON_A_CLUSTER + BAD_PODS)
def test_a_bad_job_gets_its_path_and_remedy_from_both_commands(document, path, remedy):
    message = refusal(json.dumps(document))
    assert path in message
    assert remedy in message
    assert refusal(json.dumps(document), "render") == message


def test_validate_gives_both_sizes_of_an_elastic_job():
    example = ROOT / "examples/elastic.yaml"
    result = gradkeel("validate", example)
    assert result.stdout.endswith("elastic is valid: from 2 ranks in 2 pods to 3 ranks in 3 pods\n")
    assert result.stderr == ""
    (report,) = json.loads(gradkeel("validate", "-o", "json", example).stdout)["jobs"]
    assert [report[key] for key in ("minWorkers", "minWorldSize", "workers", "worldSize")] == [2, 2, 3, 3]


def test_render_warns_that_another_sidecar_image_may_not_restart_in_place():
    result = gradkeel("render", ROOT / "examples/elastic.yaml", "--sidecar-image", "older")
    assert "spec.restartStrategy: needs a sidecar image that supports it" in result.stderr


@pytest.mark.parametrize("document", GOOD_JOBS)
def test_a_good_job_renders_to_yaml_that_every_reader_takes_for_its_json(document):
    text = json.dumps(document)
    assert gradkeel("validate", "-", stdin=text).returncode == 0
    output = gradkeel("render", "-", stdin=text).stdout
    assert list(yaml.safe_load_all(output)) == rendered(text)
    assert re.findall(r'^    "kind": "(\w+)"', as_kubectl_reads(output).stdout.decode(), re.MULTILINE) == [
        each["kind"] for each in rendered(text)
    ]


def test_every_job_of_every_file_is_reported_as_valid_or_not(tmp_path):
    (tmp_path / "two.yaml").write_text(JOB.replace("Ranks: 2", "Ranks: 0") + "---\n" + JOB.replace(": job", ": next"))
    files = [tmp_path / "two.yaml", tmp_path / "missing.yaml", write(tmp_path, job(["true"]))]
    result = gradkeel("validate", *files)
    assert result.returncode == 2
    assert result.stdout.splitlines() == [
        f"{files[0]}: next is valid: 2 ranks in 1 pod",
        f"{files[2]}: job is valid: 3 ranks in 2 pods",
    ]
    report = json.loads(gradkeel("validate", "-o", "json", *files).stdout)
    assert [(each["valid"], each.get("worldSize")) for each in report["jobs"]] == [(False, None), (True, 2), (True, 3)]
    assert report["jobs"][0]["problems"][0]["line"] == 7
    assert (report["valid"], [each["file"] for each in report["unreadable"]]) == (False, [str(files[1])])
    assert gradkeel("validate", "-f", files[2]).returncode == 0
    assert "the second starts on line 19" in refusal(JOB + "---\n" + JOB, "run")


def test_what_is_rendered_follows_the_clusters_way_of_handing_out_gpus():
    named = json.dumps(job(["true"], workers=[{"node": "a", "gpus": [3, 1]}]))
    secret, service, claim, pod = rendered(named, "--namespace", "team")
    assert {each["metadata"]["namespace"] for each in (secret, service, claim, pod)} == {"team"}
    assert "['GPU-3-of-a', 'GPU-1-of-a']" in json.dumps(claim)
    *_, pod = rendered(named, "--gpu-allocation", "direct")
    assert {"name": "NVIDIA_VISIBLE_DEVICES", "value": "3,1"} in pod["spec"]["containers"][0]["env"]
    result = gradkeel("validate", "-", "--gpu-allocation", "devicePlugin", stdin=named)
    assert result.returncode == 2
    assert "spec.workers[0].gpus: this cluster hands out GPUs through devicePlugin" in result.stderr


def test_the_sidecars_defaults_are_those_that_the_chart_gives_the_operator():
    chart = yaml.safe_load_all(subprocess.check_output(["helm", "template", ROOT / "charts/gradkeel"]))
    (operator,) = (each["spec"]["template"]["spec"] for each in chart if each and each["kind"] == "Deployment")
    words = operator["containers"][0]["args"]
    flags = [word for name in ("--sidecar-image", "--sidecar-settings") for word in words[words.index(name) :][:2]]
    assert rendered(JOB) == rendered(JOB, *flags)
    install = rendered(JOB, "--sidecar-image", "other", "--sidecar-settings", "{}")[-1]["spec"]["initContainers"][0]
    assert (install["image"], "resources" in install) == ("other", False)


def test_a_sidecar_image_that_may_be_older_is_rendered_with_flags_in_place_of_the_document():
    def options(*flags):
        return {"--config", "--ranks"} & set(rendered(JOB, *flags)[-1]["spec"]["containers"][0]["command"])

    assert (options(), options("--sidecar-image", "gradkeel-sidecar:older")) == ({"--config"}, {"--ranks"})


def test_every_command_has_help_with_examples():
    commands = re.findall(r"^  (\w+)  ", gradkeel("--help").stdout, re.MULTILINE)
    assert {"run", "top", "validate", "render", "plan", "gpus"} <= set(commands)
    for command in commands:
        result = gradkeel(command, "--help")
        assert result.returncode == 0
        assert f"Examples:\n  gradkeel {command}" in result.stdout
        assert gradkeel("help", command).stdout == result.stdout
    version = yaml.safe_load((ROOT / "charts/gradkeel/Chart.yaml").read_text())["version"]
    assert gradkeel("--version").stdout == f"gradkeel {version}\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("valdiate job.yaml", "did you mean validate?"),
        ("validate", "give a job file"),
        ("run --gpu 2 -- true", "there is no option --gpu; did you mean --gpus?"),
        ("run examples/digits.py", "put it after --"),
        ("render examples/digits.yaml -n Team", "--namespace: "),
        ("render examples/digits.yaml --sidecar-settings []", "--sidecar-settings: must be a JSON object"),
    ],
)
def test_bad_usage_names_the_cause(arguments, message):
    result = gradkeel(*arguments.split(), cwd=ROOT)
    assert result.returncode == 2
    assert message in result.stderr
