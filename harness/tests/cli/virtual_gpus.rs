use serde_json::json;

use crate::mocks::{add_nccl, compile, on_gpus, with_gpus};
use crate::support::{Project, entry};

#[test]
fn one_gpu_is_shown_as_several_in_every_way_of_asking() {
    let project = with_gpus();
    compile(&project, "cudart.c", "libcudart.so", &["-shared", "-ldl"]);
    compile(&project, "nvml.c", "libnvidia-ml.so", &["-shared"]);
    add_nccl(&project, "libnccl.so.2", 23203);
    compile(
        &project,
        "virtual_gpus.c",
        "ask",
        &["-L.", "-lcudart", "-l:libnccl.so.2", "-ldl", "-pthread"],
    );
    let tests = [
        ("all", "./ask > all", ""),
        ("two", "./ask > two", ""),
        ("own", "./ask > own", "ENVIRONMENT CUDA_VISIBLE_DEVICES=5,9"),
        ("none", "./ask | grep count=0", "ENVIRONMENT CUDA_VISIBLE_DEVICES=-1"),
    ];
    project.with_ctest(&tests, "[[suite.override]]\ntests = ['two']\ngpus = 2");

    // A space, which LD_PRELOAD cannot hold.
    on_gpus(&project, Some("3,1"), &["run", "--virtual-gpus", "6", "--out", "the run"])
        .is(0, "\"passed\":4");
    let same = "nvml=6,3 errors=0 next=1 sharing=1\n";
    for (test, answers) in [
        ("all", "visible=0,1,2,3,4,5 count=6 set=0,101 current=5,0 bus-3 peer=1"),
        ("two", "visible=0,1 count=2 set=0,101 current=1,0 bus-3 peer=1"),
        ("own", "visible=5,9 count=1 set=0,101 current=0,0 bus-3 peer=0"),
    ] {
        assert_eq!(project.read(test), format!("{answers} {same}"));
    }

    add_nccl(&project, "old.so", 22809);
    on_gpus(&project, None, &["run", "--virtual-gpus", "2", "--library", "old.so"])
        .is(3, "this is NCCL 2.28.9, and virtual GPUs need 2.30 or later");
}

#[test]
fn tests_share_them_and_entries_can_depend_on_them() {
    let project = with_gpus();
    let meet = |own, other| format!("touch {own}; until [ -e {other} ]; do sleep 0.01; done");
    let tests = [("a", &*meet("a", "b"), ""), ("b", &*meet("b", "a"), ""), ("c", "false", "")];
    project.with_ctest(&tests, "gpus = 8\ntimeout = '30s'\noptional = true");
    project.list(json!({"c": entry(json!({"when": {"virtual_gpus": ">=2", "gpus": "8"}}))}));
    on_gpus(&project, Some("2"), &["run", "--virtual-gpus", "8", "--jobs", "2"])
        .is(0, "\"known\":1");

    // Whoever asks for virtual GPUs wants no suite left out.
    on_gpus(&project, Some("2"), &["run", "--virtual-gpus", "4"])
        .is(3, "it needs 8 GPUs, and the machine has 4");
    on_gpus(&project, Some(""), &["run", "--virtual-gpus", "8"]).is(3, "CUDA_ERROR_NO_DEVICE");
    project.harness(&["run", "--virtual-gpus", "0"]).is(2, "0 is not in 1..=64");
}

#[test]
fn without_a_gpu_no_suite_runs_as_if_it_had_virtual_ones() {
    let project = Project::new();
    project.with_ctest(&[("a", "true", "")], "");
    on_gpus(&project, Some(""), &["run", "--virtual-gpus", "2"]).is(3, "it needs a GPU");
}

#[test]
fn when_the_real_gpu_is_unhealthy_they_all_are() {
    let project = with_gpus();
    let tests = [("a", "echo 2 > sick; kill -SEGV $$", ""), ("b", "true", "DEPENDS a")];
    project.with_ctest(&tests, "gpus = 1");
    let output = on_gpus(&project, Some("2,3"), &["run", "--virtual-gpus", "4", "--jobs", "2"]);
    assert_eq!(output.is(3, "GPU 2 is unhealthy").statuses(), ["a not_run", "b not_run"]);
}
