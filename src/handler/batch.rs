//! Joins a batch's inputs into one JSON list, and splits the handler's answer into one for each task.

use serde_json::value::RawValue;

use super::{Answer, Context, Failure, Nature, Reply, names};
use crate::model::Fields;

/// An answer for each task, or the failure of the whole call.
pub(crate) type BatchAnswer = Result<Vec<Answer>, Failure>;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Shape {
    OneTask,
    Batch,
    Either,
}

pub(super) fn join(tasks: Vec<(String, Context)>) -> String {
    let mut list = String::with_capacity(tasks.iter().map(|(input, _)| input.len() + 1).sum::<usize>() + 1);
    for (input, _) in tasks {
        list.extend([if list.is_empty() { "[" } else { "," }, &input]);
    }
    list + "]"
}

pub(super) fn split(answer: Answer, items_are_thrown: bool) -> BatchAnswer {
    let invalid = |problem: &str| {
        Failure::new(
            names::INVALID_OUTPUT,
            format!(
                r#"{problem}; answer a batch with a list that has {{"output": …}} or {{"error": …, "cause": …}} for each task"#
            ),
        )
    };
    let Reply::Now(list) = answer? else { return Err(invalid("a batch can't be deferred")) };
    let items: Vec<&RawValue> =
        serde_json::from_str(&list).map_err(|_| invalid("the handler's output is not a list"))?;
    let one = |item: &RawValue| {
        let fields = Fields::of(item.get());
        match (fields.text("error"), fields.get("error").unwrap_or("null"), fields.get("output")) {
            (Some(error), _, _) => {
                let cause = fields
                    .text("cause")
                    .or_else(|| fields.get("cause").filter(|json| *json != "null").map(str::to_owned));
                let cause = cause.unwrap_or_default();
                let failure = Failure::thrown(&error, &cause, &cause);
                // An error name from a command counts as chosen and not as thrown. A command can still ask for a wait
                // with `RetryAfter`, as a Lambda handler does, and that stays a throttle.
                let is_chosen = !items_are_thrown && failure.nature() == Nature::Thrown;
                Err(if is_chosen { failure.of_nature(Nature::Chosen) } else { failure })
            }
            (None, "null", Some(output)) => Ok(Reply::Now(output.to_owned())),
            _ => Err(invalid("the task's item has neither an output nor an error name")),
        }
    };
    Ok(items.into_iter().map(one).collect())
}

/// Returns exactly `count` answers. If the whole call failed or gave another number of results, every task fails.
pub(crate) fn for_each_task(answer: BatchAnswer, count: usize) -> Vec<Answer> {
    match answer {
        Ok(answers) if answers.len() == count => answers,
        Ok(answers) => {
            let cause = format!(
                "the handler gave {} results for a batch of {count} tasks; give one for each, in order",
                answers.len()
            );
            vec![Err(Failure::new(names::INVALID_OUTPUT, cause)); count]
        }
        Err(failure) => vec![Err(failure); count],
    }
}
