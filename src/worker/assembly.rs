//! Checking a builder's settings, and choosing each activity's handler.

use std::sync::Arc;

use super::Builder;
use crate::builtin::{batch, echo, from_setting, layers, payload, start, units};
use crate::config::settings::{ACTIVITIES, ACTIVITY_ARN, BATCH_SIZE, COMMAND, ECHO, FUNCTION, RUNTIME};
use crate::config::{ActivitySpec, Config, Echo, ProgramKind, nearest, no_activity, refuse};
use crate::drain::Served;
use crate::handler::{Handler, Shape};
use crate::invocation::Plan;
use crate::model::{Changes, Error, Memory};

impl Builder {
    pub(crate) fn config(&self) -> (Config, Vec<String>) {
        let overrides = Vec::from_iter(self.activities.iter().map(|activity| activity.given.clone()));
        let (mut config, problems) = Config::read(&self.settings(), &overrides);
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
            if self.rust_handler_of(spec).is_none() || spec.program.as_ref().is_some_and(|program| program.is_own) {
                problems.extend(config.require_units_key(spec).err());
            }
            let handler = self.handler_of(spec, &config, &memory, &changes, &mut warnings);
            match handler.and_then(|handler| self.wrap(handler, spec, &memory, &changes)) {
                Ok(handler) => served.push(Served::new(spec.clone(), handler, self.hooks.clone())),
                Err(problem) => problems.push(problem),
            }
        }
        problems.append(&mut config.idle_limits);
        for activity in &self.activities {
            let name = &activity.given.activity;
            if config.activities.is_empty() || config.activities.iter().any(|spec| spec.is_called(name)) {
                continue;
            }
            let unlisted = format!("neither {ACTIVITY_ARN} nor {ACTIVITIES} lists it");
            // One program may hold the handlers of several deployments.
            if activity.handler.is_some() {
                warnings.push(format!("the handler for {name:?} is unused: {unlisted}"));
                continue;
            }
            let names = Vec::from_iter(config.activities.iter().map(|spec| spec.name.as_str()));
            let meant = nearest(name, names.clone()).map_or_else(|| names.join(" or "), str::to_owned);
            problems.push(format!(
                "the configuration for the activity {name:?} applies to nothing, because {unlisted}: \
                 write {meant} instead"
            ));
        }
        problems.dedup();
        refuse(&problems)?;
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
        let is_echo = spec.program.is_none() && self.has_echo;
        match (spec.batch, handler.shape()) {
            (None, Shape::Batch) => {
                return Err(format!("{} has a batch handler: set {BATCH_SIZE}, or call batch_size(…)", spec.name));
            }
            (Some(_), Shape::OneTask) if is_echo => {
                return Err(format!("{} has no handler, and echo can't take batches: unset {BATCH_SIZE}", spec.name));
            }
            (Some(_), Shape::OneTask) => {
                return Err(format!(
                    "{BATCH_SIZE} is set for {}, whose handler takes one task: use batch_handler(…), or unset it",
                    spec.name
                ));
            }
            (Some(settings), _) => handler = batch::wrap(handler, settings.size, changes.clone()),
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
        // A batch waits for one start for all its tasks.
        if spec.batch.is_none() {
            handler = start::wrap(handler);
        }
        if let Some(bucket) = &spec.payload_bucket {
            handler = payload::wrap(handler, bucket.clone(), memory.clone());
        }
        Ok(handler)
    }

    fn own_handler_of(&self, spec: &ActivitySpec) -> Option<&Arc<dyn Handler>> {
        let mut given = self.activities.iter().rev().filter(|activity| spec.is_called(&activity.given.activity));
        given.find_map(|activity| activity.handler.as_ref())
    }

    pub(crate) fn rust_handler_of(&self, spec: &ActivitySpec) -> Option<&Arc<dyn Handler>> {
        self.own_handler_of(spec).or(self.default_handler.as_ref())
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
        let (own, rust) = (self.own_handler_of(spec), self.rust_handler_of(spec));
        let Some(program) = &spec.program else {
            return rust.cloned().map_or_else(|| self.echo_for(spec, config), Ok);
        };
        let is_inherited = !self.in_code.contains_key(COMMAND.variable());
        match (rust, own.is_some(), program.is_own) {
            (None, _, _) | (_, false, true) => {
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

    fn echo_for(&self, spec: &ActivitySpec, config: &Config) -> Result<Arc<dyn Handler>, String> {
        let fix = match &config.echo {
            _ if !self.has_echo => format!("call handler(…) or handler_for({:?}, …)", spec.name),
            Echo::Off => format!("set {FUNCTION}, {RUNTIME} or {COMMAND}, or {ECHO}=true if echo is what you want"),
            Echo::AnyTask => return Ok(echo::handler()),
            Echo::TasksOf(machine) => return Ok(echo::for_tasks_of(machine)),
        };
        Err(format!("{} has no handler: {fix}", spec.arn))
    }
}
