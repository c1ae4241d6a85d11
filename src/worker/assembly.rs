//! Checking a builder's settings, and choosing each activity's handler.

use std::sync::Arc;

use super::Builder;
use crate::builtin::{batch, from_setting, layers, payload, units};
use crate::config::settings::{ACTIVITIES, ACTIVITY_ARN, BATCH_SIZE, COMMAND, ECHO, FUNCTION, PROCESSES, RUNTIME};
use crate::config::{ActivitySpec, Config, ProgramKind, no_activity, refuse};
use crate::drain::Served;
use crate::handler::{Handler, Shape};
use crate::invocation::Plan;
use crate::model::{Changes, Error, Memory};

impl Builder {
    pub(crate) fn config(&self) -> (Config, Vec<String>) {
        let overrides = Vec::from_iter(self.activities.iter().map(|activity| activity.given.clone()));
        let (mut config, problems) = Config::read(&self.settings, &overrides);
        if self.has_lambdas_limits {
            config.fit_defaults_in_lambda();
        }
        (config, problems)
    }

    pub(crate) fn plan(self) -> Result<Plan, Error> {
        let (mut config, mut problems) = self.config();
        if config.activities.is_empty() && !self.is_set(ACTIVITY_ARN) && !self.is_set(ACTIVITIES) {
            problems.insert(0, no_activity());
        }
        let mut served = Vec::new();
        let mut warnings = Vec::new();
        let changes = Changes::default();
        let memory = Memory::of_function(changes.clone());
        for spec in &config.activities {
            let handler = self.handler_of(spec, &config, &memory, &changes, &mut warnings);
            match handler.and_then(|handler| self.wrap(handler, spec, &memory, &changes)) {
                Ok(handler) => served.push(Served::new(spec.clone(), handler, self.hooks.clone(), &served)),
                Err(problem) => problems.push(problem),
            }
        }
        problems.dedup();
        refuse(&problems)?;
        for name in self.activities.iter().map(|activity| &activity.given.activity) {
            if !config.activities.iter().any(|spec| spec.is_called(name)) {
                warnings.push(format!(
                    "the handler for {name:?} is unused: neither {ACTIVITY_ARN} nor {ACTIVITIES} lists it"
                ));
            }
        }
        if cfg!(panic = "abort") {
            warnings.push(
                "this build aborts on a panic, which would end every task in hand. Set \
                 panic = \"unwind\" under [profile.release] in Cargo.toml"
                    .to_owned(),
            );
        }
        warnings.dedup();
        config.warnings.extend(warnings);
        Ok(Plan::new(config, served, changes, self.before_reply))
    }

    /// From the inside out: batches, so that layers see single tasks, and payloads last, so that they see whole ones.
    fn wrap(
        &self,
        mut handler: Arc<dyn Handler>,
        spec: &ActivitySpec,
        memory: &Arc<Memory>,
        changes: &Changes,
    ) -> Result<Arc<dyn Handler>, String> {
        let is_echo = self.echo.as_ref().is_some_and(|echo| Arc::ptr_eq(echo, &handler));
        match (spec.batch, handler.shape()) {
            (None, Shape::Batch) => {
                return Err(format!("{} has a batch handler: set {BATCH_SIZE}, or call batch_size(…)", spec.name));
            }
            (Some(_), Shape::OneTask) if is_echo => {
                return Err(format!("{} has no handler, and echo takes no batch: unset {BATCH_SIZE}", spec.name));
            }
            (Some(_), Shape::OneTask) => {
                return Err(format!(
                    "{BATCH_SIZE} is set for {}, whose handler takes one task: use batch_handler(…), or unset it",
                    spec.name
                ));
            }
            (Some(settings), _) => handler = batch::wrap(handler, settings, changes.clone()),
            (None, _) => {}
        }
        let mut all_layers = self.layers.clone();
        for activity in self.activities.iter().filter(|activity| spec.is_called(&activity.given.activity)) {
            all_layers.extend_from_slice(&activity.layers);
        }
        if !all_layers.is_empty() {
            handler = layers::wrap(handler, &all_layers);
        }
        if let Some(pointer) = &spec.units_key {
            handler = units::wrap(handler, pointer);
        }
        if let Some(bucket) = &spec.payload_bucket {
            handler = payload::wrap(handler, bucket.clone(), memory.clone());
        }
        Ok(handler)
    }

    /// What is given for the activity alone comes before what is given for all.
    fn handler_of(
        &self,
        spec: &ActivitySpec,
        config: &Config,
        memory: &Arc<Memory>,
        changes: &Changes,
        warnings: &mut Vec<String>,
    ) -> Result<Arc<dyn Handler>, String> {
        let mut given = self.activities.iter().rev().filter(|activity| spec.is_called(&activity.given.activity));
        let own = given.find_map(|activity| activity.handler.as_ref());
        let rust = own.or(self.default_handler.as_ref());
        let Some(program) = &spec.program else {
            return rust.cloned().map_or_else(|| self.echo_for(spec, config, warnings), Ok);
        };
        let is_inherited = self.inherited_command.as_ref().is_some_and(|command| command.trim() == program.value);
        match (rust, own.is_some(), program.is_own) {
            (None, _, _) | (_, false, true) => {
                if spec.shares_by_default() {
                    warnings.push(format!(
                        "the runtime processes of {} share /tmp, so a handler with a fixed scratch path can succeed \
                         with another task's data. Set {PROCESSES} to 1, or to more if that can't happen",
                        spec.name
                    ));
                }
                from_setting(program, spec, memory, changes).map_err(|fix| format!("{}: {fix}", program.origin))
            }
            (Some(handler), _, false) if program.kind == ProgramKind::Command && is_inherited => {
                warnings.push(format!("{COMMAND} is ignored for {}: this program has a handler of its own", spec.name));
                Ok(handler.clone())
            }
            (Some(handler), true, false) => Ok(handler.clone()),
            _ => Err(format!("{}: {} has a Rust handler too; keep one of the two", program.origin, spec.name)),
        }
    }

    fn echo_for(
        &self,
        spec: &ActivitySpec,
        config: &Config,
        warnings: &mut Vec<String>,
    ) -> Result<Arc<dyn Handler>, String> {
        let name = &spec.name;
        let echo = self
            .echo
            .clone()
            .ok_or_else(|| format!("{} has no handler: call handler(…) or handler_for({name:?}, …)", spec.arn))?;
        let fix = format!("set {FUNCTION}, {RUNTIME} or {COMMAND}, or {ECHO}=true if echo is what you want");
        match config.echo {
            Some(true) => {}
            Some(false) => return Err(format!("{} has no handler: {fix}", spec.arn)),
            None => {
                warnings.push(format!("{name} has no handler, so the echo handler will answer its real tasks: {fix}"))
            }
        }
        Ok(echo)
    }
}
