use base64::Engine;
use proptest::prelude::*;

use super::*;

/// Made up, as are all secrets here.
const BODY: &str = "Qm7xKd2PvR9sLw4TzY8bNc3HfJ6gVa5EuX";

fn masked(text: &str, secrets: &[&str]) -> String {
    let mut known = Values::default();
    secrets.iter().for_each(|secret| known.add(secret, Scope::Name));
    let once = mask_as(text, Scope::Text, &known).into_owned();
    assert_eq!(mask_as(&once, Scope::Text, &known), once, "a second masking changed it");
    once
}

fn has_piece(text: &str, secret: &str, length: usize) -> bool {
    (length..=secret.len()).any(|end| text.contains(&secret[end - length..end]))
}

#[test]
fn names_of_secrets_are_told_from_names_of_settings() {
    let secrets = "HF_TOKEN TOKEN_FOR_CI AWS_SECRET_ACCESS_KEY PGPASSWORD DB_PASS apiKey --api-key \
        MY_KEY_2 SECRETKEY GH_PAT GITLAB_GROUP_TOKEN CACHE_PASSWORD \
        SLACK_WEBHOOK_URL GOOGLE_CREDENTIALS";
    let settings = "TOKENIZERS_PARALLELISM SSH_KEY_FILE SSH_AUTH_SOCK PWD OLDPWD PATH CACHE_KEY GIT_CONFIG_KEY_0 \
        MAX_TOKENS BUILDKITE_STEP_KEY KEYBOARD GIT_AUTHOR_NAME --keyword --no-token";
    secrets.split_whitespace().for_each(|name| assert!(heuristics::is_secret_name(name), "{name}"));
    settings
        .split_whitespace()
        .for_each(|name| assert!(!heuristics::is_secret_name(name), "{name}"));
    let values = "true postgres 4096 1024,2048 128x4096 /etc/ssl/private/ci.pem ~/.ssh/id_ed25519";
    for value in values.split_whitespace() {
        assert!(!heuristics::may_be_secret(value), "{value}");
    }
}

#[test]
fn patterns_are_masked_without_being_known() {
    let (head, tail) = (&BODY[..9], &BODY[21..]);
    for text in [
        format!("401 for hf_{BODY}"),
        format!("x%3Dghp_{BODY}&y"),
        format!("github_pat_11{BODY}_{BODY} glpat-{BODY} xoxb-12-34-{BODY} sk-proj-{BODY}"),
        format!("AKIA{}", BODY[..16].to_uppercase()),
        format!("eyJhbGciOiJIUzI1NiJ9.{BODY}.{BODY}"),
        format!("https://bot:{BODY}@host/a.git https://{BODY}@host"),
        format!("token={BODY} user_token: {BODY} MY_KEY={BODY} DB_PASS={BODY} access_token={head}"),
        format!("https://hooks.slack.com/services/T01/B02/{BODY}"),
        format!("https://a.logic.azure.com/invoke?sv=1&sig={BODY}"),
        format!("{{'Authorization': 'Basic {BODY}'}}"),
        format!("Command '['up', '--api-key', '{BODY}']' failed; up --password={BODY}"),
        format!(
            "self = environ({{'AWS_SECRET_ACCESS_KEY': '{BODY}', 'A': 'b...{tail}', 'C': 'd'}})"
        ),
        format!(r#"{{\"client_secret\": \"{BODY}\"}}"#),
        format!("assert 'hf_{head}...{tail}' == 'x'\nE   - {}", &BODY[12..]),
        format!("E   hf_{}\nE   {}", &BODY[..14], &BODY[14..]),
        format!("-----BEGIN RSA PRIVATE KEY-----\n{BODY}\n{head}=\n-----END RSA PRIVATE KEY-----"),
        format!(r"-----BEGIN PRIVATE KEY-----\n{BODY}\n{BODY}"),
    ] {
        let masked = masked(&text, &[]);
        assert!(!has_piece(&masked.to_uppercase(), &BODY.to_uppercase(), 6), "{masked}");
    }
}

#[test]
fn ordinary_text_stays() {
    let secrets = [
        "my-integration-password",
        "test_secret_key",
        "https://hooks.example.com/services/T0Ab1Cd2Ef3Gh4",
    ];
    for text in [
        "commit 9d3c699e1b7a4f0c8d2e5a6b3c9f1d0e7a8b4c2d of https://hooks.example.com/services/",
        "dEQP-GLES3.shaders.highp_vec4_lines_r8g8b8a8_fragment test_highs_and_lows_of_the_ring",
        "KeyError: 'layer1.0.conv1.weight'; missing key: encoder.block0.attn",
        "test_hf_GPT2LMHeadModel_train hf_T5_generate hf_hub_download running hf_Bert... ok",
        "task-0123456789abcdef0123456789abcdef sk-learn disk-3fa85f64-5717-4562-b3fc-2c963f66afa6",
        "token = tokenizer.next_token(); unexpected token: identifier1; max_tokens=1000000",
        "TOKENIZERS_PARALLELISM=false SSH_KEY_FILE=/home/ci/.ssh/id_ed25519 CACHE_KEY=linux-x86_64",
        "the integration-suite needs a password... --token is required",
        "tests/test_api_key.py::test_secret_rotation_v2 http://localhost:8080...",
        "test_secret_key_rotation ssh://git@github.com/a/b docker://ubuntu@sha256:9d3c699e1b7a",
        "tokens: torch.int64, input_tokens=128x4096, next_token=layer12, InvalidToken: HTTP401x",
        "KEY_ERROR: layer1.weight, TOKEN_STATUS=EXPIRED_401, UCX_RKEY=0x00001a2b",
        "password = b64encode(noise); METADATA_KEY = 'custom_metadata_of_shards'",
    ] {
        assert_eq!(masked(text, &secrets), text);
    }
}

#[test]
fn a_token_of_letters_alone_is_masked_when_it_is_wrapped_or_in_a_diff() {
    let (head, tail) = ("hf_wqZRtyybNMKplxVC", "jhgFDsaaeUIooPlmnb");
    assert_eq!(masked(&format!("{head}\n{tail}\nKeyError"), &[]), "***\n***\nKeyError");
    assert_eq!(masked(&format!("'{head}{tail}'\n- {tail}"), &[]), "'***'\n- ***");
}

#[test]
fn ten_characters_of_a_hexadecimal_secret_are_masked() {
    let secret = "9d3c699e1b7a4f0c8d2e5a6b0012345fa8b4c2d1";
    assert_eq!(masked("- b0012345fa?\n+ 9d3c699e1b!", &[secret]), "- ***?\n+ ***!");
}

#[test]
fn names_stay_apart_and_keep_their_made_up_logins() {
    let name = |text: &str| mask_as(text, Scope::Name, &Values::default()).into_owned();
    let [one, other] = ["a", "b"].map(|end| name(&format!("test_up[hf_{BODY}{end}-fp16]")));
    assert!(one != other && one.starts_with("test_up[***-") && one.ends_with("-fp16]"), "{one}");
    assert_eq!(name(&one), one);
    assert_eq!(name("test_url[http://user:pass@host]"), "test_url[http://user:pass@host]");
}

proptest! {
    #![proptest_config(crate::seeded(200))]

    #[test]
    fn a_known_secret_is_masked_however_it_is_cut(
        secret in "([A-Z][a-z][0-9][a-zA-Z/+&\"]){8,11}",
        cut in 3..29usize,
        gap in "\n|\nE     |\r\n\\[rank0\\]: |\x1b\\[0m|'\n  '|\\.\\.\\.",
        before in "[a-z:]{0,3}",
    ) {
        let (head, tail) = secret.split_at(cut);
        let shortened = format!("'{}...{}'", &secret[..4], &secret[secret.len() - 4..]);
        prop_assert_eq!(masked(&shortened, &[&secret]), "'***...***'");
        prop_assert_eq!(masked(&format!("<{head}{gap}{tail}>"), &[&secret]), format!("<***{gap}***>"));
        for text in [serde_json::json!(secret).to_string(), quick_xml::escape::escape(&*secret).into()] {
            prop_assert_eq!(masked(&text, &[&secret]).replace('"', ""), "***");
        }
        let encoded = base64::engine::general_purpose::STANDARD.encode(before + &secret);
        prop_assert!(masked(&encoded, &[&secret]).len() < 12);
    }
}
