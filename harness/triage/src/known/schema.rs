//! Checks a list against its schema, and puts the validator's errors in a user's terms.

use jsonschema::ValidationError;
use jsonschema::error::{TypeKind, ValidationErrorKind as Problem};
use serde_json::Value;

use super::lint::Severity::Broken;
use super::source::{Source, pointer};
use crate::text::{shortened, suggest};

pub fn validate(list: &Value, source: &mut Source) {
    let schema = schemars::schema_for!(super::ListFile).into();
    let validator = jsonschema::options()
        .should_validate_formats(true)
        .build(&schema)
        .expect("a generated schema");
    for error in validator.iter_errors(list) {
        explain(&error, &schema, source);
    }
    for (key, entries) in list["tests"].as_object().into_iter().flatten() {
        let path = pointer("/tests", key);
        check_count(entries, &path, source);
        for (index, entry) in entries.as_array().into_iter().flatten().enumerate() {
            check_count(entry, &format!("{path}/{index}"), source);
        }
    }
}

/// To the schema, `2.0` and `5000000000` are integers too.
fn check_count(entry: &Value, path: &str, source: &mut Source) {
    let count = &entry["blocks"];
    if count.as_f64().is_some_and(|count| count >= 0.0 && count.fract() == 0.0)
        && count.as_u64().is_none_or(|count| count > u32::MAX.into())
    {
        let problem = format!("{count} is not a valid count");
        source.reject(&format!("{path}/blocks"), &problem, "write a whole number, like 2");
    }
}

fn explain(error: &ValidationError, schema: &Value, source: &mut Source) {
    let path = error.instance_path().as_str();
    let value = shortened(&error.instance().to_string(), 60);
    let wrong_type = format!("{value} has the wrong type");
    match error.kind() {
        Problem::AnyOf { context } => {
            // The user meant the alternative that has the value's own type.
            let is_wrong_type = |inner: &ValidationError| {
                matches!(inner.kind(), Problem::Type { .. })
                    && inner.instance_path().as_str() == path
            };
            let names_values =
                |inner: &ValidationError| matches!(inner.kind(), Problem::Enum { .. });
            let meant = context.iter().find(|errors| {
                !errors.iter().any(is_wrong_type) || errors.iter().any(names_values)
            });
            let Some(errors) = meant else {
                return source.reject(path, &wrong_type, alternatives(path));
            };
            for inner in errors.iter().filter(|inner| !is_wrong_type(inner)) {
                explain(inner, schema, source);
            }
        }
        Problem::AdditionalProperties { unexpected } => {
            for name in unexpected {
                let offset = source.name_offset(&pointer(path, name));
                let fix = suggest(name, fields_at(path, schema));
                source.report(Broken, offset, &format!("there is no field {name:?}"), &fix);
            }
        }
        Problem::Required { property } => {
            source.reject(path, &format!("the field {property} is missing"), "add it")
        }
        Problem::Enum { options } => {
            let valid = options.as_array().into_iter().flatten().filter_map(Value::as_str);
            let fix = suggest(error.instance().as_str().unwrap_or(""), valid);
            source.reject(path, &format!("{value} is not allowed here"), &fix);
        }
        Problem::Format { .. } => {
            source.reject(path, &format!("{value} is not a date"), "write it as YYYY-MM-DD")
        }
        Problem::MinItems { .. } => {
            source.reject(path, "the array is empty", "fill it, or remove the field")
        }
        Problem::Type { .. } if matches!(path, "" | "/tests" | "/categories") => {
            let fix = match path {
                "/tests" => {
                    r#"give an object of tests and their categories, like {"test_a": "slow_init"}"#
                }
                "/categories" => {
                    r#"give an object of causes and their descriptions, like {"slow_init": "..."}"#
                }
                _ => r#"give an object with "tests" and "categories""#,
            };
            source.reject(path, &format!("{value} is not an object"), fix);
        }
        Problem::Type { kind: TypeKind::Single(wanted) } => {
            source.reject(path, &wrong_type, &format!("give a value of the type {wanted}"))
        }
        _ => source.reject(path, &error.masked_with(value).to_string(), "change the value to fit"),
    }
}

fn alternatives(path: &str) -> &'static str {
    match path.split('/').collect::<Vec<_>>()[..] {
        ["", "tests", _] => "give a category's name, an entry or an array of entries",
        ["", "categories", _] => "give a string, or an object with a \"description\"",
        _ => "give a string, or an array of strings",
    }
}

fn fields_at<'a>(path: &str, schema: &'a Value) -> impl Iterator<Item = &'a str> {
    let fields = match path.split('/').nth(1) {
        Some("tests") => "/$defs/Entry/properties",
        Some(_) => "/$defs/Category/anyOf/1/properties",
        None => "/properties",
    };
    let fields = schema.pointer(fields).and_then(Value::as_object);
    fields.into_iter().flat_map(|fields| fields.keys().map(String::as_str))
}
