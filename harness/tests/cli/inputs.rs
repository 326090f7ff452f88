//! The forms in which reports come, and the limits on them.

use std::io::{Cursor, Write};

use proptest::prelude::*;

use crate::support::{
    Output, Project, failed, fixture, passed, property_cases, recorded_reports, report,
};

fn gzip(bytes: impl AsRef<[u8]>) -> Vec<u8> {
    let mut packer = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::best());
    packer.write_all(bytes.as_ref()).unwrap();
    packer.finish().unwrap()
}

fn zip(files: &[(&str, &[u8])]) -> Vec<u8> {
    let mut archive = zip::ZipWriter::new(Cursor::new(Vec::new()));
    for (name, content) in files {
        archive.start_file(*name, zip::write::SimpleFileOptions::default()).unwrap();
        archive.write_all(content).unwrap();
    }
    archive.finish().unwrap().into_inner()
}

/// As a file, and through standard input, which must agree.
fn replay(bytes: impl AsRef<[u8]>) -> Output {
    let project = Project::new();
    let output = project.write("report", bytes).harness(&["replay", "report"]);
    let mut piped = project.command(&["replay", "-"]);
    piped.stdin(std::fs::File::open(project.path("report")).unwrap());
    let piped = Output::of(piped);
    assert_eq!(
        (piped.code, piped.stdout.lines().last()),
        (output.code, output.stdout.lines().last())
    );
    output
}

#[test]
fn packed_reports_read_as_plain_ones_do() {
    let (good, bad) = (report(&passed("a", "t")), report(&failed("a", "u", "no")));
    let artifact = zip(&[
        ("linux/good.xml", good.as_bytes()),
        ("linux/bad.XML.gz", &gzip(&bad)),
        ("coverage.xml", b"<coverage/>"),
        ("log.txt", b"not a report"),
        ("__MACOSX/linux/._good.xml", b"\0\x05\x16\x07"),
    ]);
    let both = "1 passed, 1 unexpected failures -> FAILED";
    for bytes in [
        [gzip(&good), gzip(&bad)].concat(),
        (good.clone() + &bad).into(),
        zip(&[("all.zip", &artifact)]),
        gzip(&artifact),
    ] {
        replay(bytes).is(1, both);
    }
    Project::new().write("in/artifact.zip", &artifact).harness(&["replay", "in"]).is(1, both);
    replay(zip(&[("log.txt", b"")])).is(3, "holds no report");
    replay("").is(3, "it is empty");
    Project::new().harness(&["replay", "-", "-"]).is(2, "only once");
}

#[test]
fn no_archive_that_may_hold_a_report_is_passed_over() {
    let tar = |name: &str, content: &str| {
        let (mut archive, mut header) = (tar::Builder::new(Vec::new()), tar::Header::new_gnu());
        header.set_size(content.len() as u64);
        archive.append_data(&mut header, name, content.as_bytes()).unwrap();
        archive.into_inner().unwrap()
    };
    let bad = tar("linux/bad.xml", &report(&failed("a", "u", "no")));
    for (name, bytes, code, text) in [
        ("more.tar.gz", gzip(&bad), 1, "1 passed, 1 unexpected"),
        ("more.tgz", gzip(&bad), 1, "1 passed, 1 unexpected"),
        ("more.tar", bad[..1024].to_vec(), 3, "more.tar is cut short"),
        ("logs.tar.gz", gzip(tar("log.txt", "text")), 0, "1 passed"),
        ("more.xml.bz2", b"BZh9".to_vec(), 3, "more.xml.bz2 is packed"),
        ("more.tar.zst", b"(".to_vec(), 3, "more.tar.zst is packed"),
        ("more.7z", b"7z".to_vec(), 3, "more.7z is packed"),
        ("log.txt.xz", b"x".to_vec(), 0, "1 passed"),
    ] {
        let project = Project::new();
        project.write("good.xml", report(&passed("a", "t"))).write(name, bytes);
        project.harness(&["replay", "."]).is(code, text);
    }
}

#[test]
fn a_zipped_run_folder_is_read_by_its_record() {
    let record = std::fs::read(fixture("runs/version-1/record.jsonl")).unwrap();
    let runners_own = report(&failed("a", "t", "no"));
    let zipped =
        zip(&[("run/record.jsonl", &record), ("run/logs/c/ctest.xml", runners_own.as_bytes())]);
    assert_eq!(replay(zipped).is(0, "PASSED").stdout, replay(record).stdout);
}

#[test]
fn encodings_read_alike() {
    let text = report(&failed("a", "größe", "a\r\nb"));
    let declared = |name: &str| format!("<?xml version='1.0' encoding='{name}'?>\r\n{text}");
    let wide = |text: String, bytes: fn(u16) -> [u8; 2]| {
        text.encode_utf16().flat_map(bytes).collect::<Vec<_>>()
    };
    for bytes in [
        wide(format!("\u{feff}{}", declared("utf-8")), u16::to_be_bytes),
        wide(format!("\u{feff}{}", declared("UTF-16")), u16::to_le_bytes),
        declared("UTF-16").into(),
        declared("US-ASCII").into(),
        declared("ISO-8859-1").chars().map(|c| c as u8).collect(),
    ] {
        replay(bytes).is(1, "* a::größe\n");
    }
    replay(wide(declared("UTF-16"), u16::to_le_bytes)).is(2, "UTF-16 without a byte order mark");
}

#[test]
fn limits_refuse_and_name_themselves() {
    replay("<testsuite>".repeat(300)).is(2, "nested more than 256 deep");
    replay((0..5).fold(report("").into_bytes(), |bytes, _| gzip(bytes)))
        .is(2, "nested more than 4 deep");
    let bomb = [gzip("<testsuite>"), gzip(vec![b' '; 1 << 20]).repeat(4096)].concat();
    let project = Project::new();
    project
        .write("bomb.xml.gz", bomb)
        .harness(&["replay", "."])
        .is(2, "more than 250 times its size");

    // A zip's index says how large each file claims to be.
    let mut claims = zip(&[("r.xml", report("").as_bytes())]);
    let index = claims.windows(4).position(|mark| mark == b"PK\x01\x02").unwrap();
    claims[index + 24..][..4].copy_from_slice(&(3u32 << 30).to_le_bytes());
    replay(claims).is(2, "r.xml: what it unpacks to is larger than the limit of 2048 MiB");

    std::fs::File::create(project.path("huge")).unwrap().set_len(3 << 30).unwrap();
    project.harness(&["replay", "huge"]).is(2, "huge: it is larger than the limit of 2048 MiB");
    project.harness(&["lint", "huge"]).is(2, "huge: it is larger than the limit of 64 MiB");
    let mut endless = std::fs::File::create(project.path("endless")).unwrap();
    endless.write_all(b"<testsuite name='").and_then(|()| endless.set_len(200 << 20)).unwrap();
    project
        .harness(&["replay", "endless"])
        .is(2, "a tag or text is larger than the limit of 128 MiB");
}

#[test]
fn entities_are_not_expanded() {
    let project = Project::new();
    let secret = project.write("secret", "hunter2").path("secret");
    let defined = format!(
        "<!DOCTYPE t [<!ENTITY file SYSTEM 'file://{}'><!ENTITY no '<failure/>'>]>",
        secret.display()
    );
    replay(defined.clone() + &report(&failed("a", "t", "&file; &lt;")))
        .is(1, "failure: &file; <\n");
    replay(defined + &report("<testcase name='t'>&no;</testcase>"))
        .is(3, "an entity in place of results");
}

#[test]
fn a_large_report_keeps_every_case_and_its_end() {
    let cases: String =
        (0..20_000).map(|number| passed("a", &format!("t{}", number % 15_000))).collect();
    let whole = report(&(cases + &failed("a", "t7", "late")));
    let output = Project::new().write("r.xml", &whole).json(&["replay", "r.xml"]).value();
    assert_eq!(
        (output["tests"].as_array().unwrap().len(), &output["tests"][7]["message"]),
        (15_000, &"late".into())
    );
    replay(&whole[..whole.len() / 2]).is(3, "INCOMPLETE");
    replay(whole.replace("<failure", &"<a>".repeat(300))).is(2, "nested more than");
}

proptest! {
    #![proptest_config(property_cases(200))]

    #[test]
    fn no_truncation_of_a_report_is_green(case: prop::sample::Index, form in 0..3, cut: prop::sample::Index) {
        let cases = recorded_reports();
        let text = std::fs::read(case.get(&cases).join("run.xml")).unwrap();
        let end = text.iter().rposition(|byte| *byte == b'>').map_or(0, |last| last + 1);
        let whole = [text[..end].to_vec(), gzip(&text), zip(&[("run.xml", &text)])][form as usize].clone();
        prop_assume!(!whole.is_empty());
        // With every failure excused, only the cut can keep it from being green.
        let project = Project::new();
        project.list(serde_json::json!({"*": {"category": "c", "match": "glob", "blocks": 9}}));
        let output = project.write("part", &whole[..cut.index(whole.len())]).harness(&["replay", "part"]);
        prop_assert!([1, 2, 3].contains(&output.code), "{:?}", output);
    }
}

#[test]
fn a_count_with_a_decimal_point_is_refused_with_its_place() {
    let project = Project::new();
    let list = "{\"categories\": {\"c\": \"\"}, \"tests\":\n{\"t\": [{\"category\": \"c\", \"blocks\": 2.0}]}}";
    project
        .write("known_failures.json", list)
        .harness(&["lint"])
        .is(1, ":2:36: error: 2.0 is not a valid count");
}
