//! The functions of a CloudFormation stack.

use std::sync::Arc;

use aws_sdk_cloudformation::Client;
use aws_sdk_cloudformation::operation::list_stack_resources::ListStackResourcesOutput;

use super::{Call, Clients, Read, Sdk, retry_briefly};

/// Their names, with those of the stacks that it nests.
pub(crate) async fn functions_of(sdk: Arc<Sdk>, region: &str, stack: &str) -> Read<Vec<String>> {
    let clients = Clients::new(sdk, Client::new);
    let mut functions = Vec::new();
    let mut pages = vec![(stack.to_owned(), None)];
    while let Some((stack, token)) = pages.pop() {
        let read = || -> Call<ListStackResourcesOutput> {
            let request = clients.get(region).list_stack_resources().stack_name(&stack).set_next_token(token.clone());
            Box::pin(async { clients.check(request.send().await).await })
        };
        let page = retry_briefly("cloudformation:ListStackResources", read).await?;
        for resource in page.stack_resource_summaries.unwrap_or_default() {
            match (resource.resource_type.as_deref(), resource.physical_resource_id) {
                (Some("AWS::Lambda::Function"), Some(name)) => functions.push(name),
                (Some("AWS::CloudFormation::Stack"), Some(nested)) => pages.push((nested, None)),
                _ => {}
            }
        }
        pages.extend(page.next_token.map(|token| (stack, Some(token))));
    }
    Ok(functions)
}
