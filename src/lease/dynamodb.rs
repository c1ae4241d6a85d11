//! The table through the AWS SDK.

use std::collections::HashMap;
use std::sync::Arc;

use aws_sdk_dynamodb::Client;
use aws_sdk_dynamodb::operation::update_item::builders::UpdateItemFluentBuilder;
use aws_sdk_dynamodb::types::{AttributeValue, ReturnValue};
use serde_json::Value;

use super::stored::{Attributes, Table};
use crate::service::{Call, Clients, Sdk, ServiceFault};

pub(crate) struct DynamoDb {
    clients: Clients<Client>,
    table: String,
    region: String,
}

impl DynamoDb {
    /// `table` is a name in `region`, or an ARN with a region of its own.
    pub(crate) fn new(sdk: Arc<Sdk>, table: &str, region: &str) -> Self {
        let region = table.split(':').nth(3).unwrap_or(region).to_owned();
        Self { clients: Clients::new(sdk, Client::new), table: table.to_owned(), region }
    }

    fn update_item(&self, id: &str) -> UpdateItemFluentBuilder {
        let request = self.clients.get(&self.region).update_item().table_name(&self.table);
        request.key("id", AttributeValue::S(id.to_owned())).return_values(ReturnValue::AllNew)
    }
}

impl Table for DynamoDb {
    fn get<'a>(&'a self, id: &'a str) -> Call<'a, Attributes> {
        Box::pin(async move {
            let request = self.clients.get(&self.region).get_item().table_name(&self.table).consistent_read(true);
            let reply = self.clients.check(request.key("id", AttributeValue::S(id.to_owned())).send().await).await?;
            Ok(to_json(reply.item.unwrap_or_default()))
        })
    }

    fn update<'a>(&'a self, id: &'a str, revision: u64, set: Attributes) -> Call<'a, Option<Attributes>> {
        let assignments = Vec::from_iter(set.keys().map(|name| format!("#{name} = :{name}"))).join(", ");
        let mut request = self.update_item(id).update_expression(format!("SET {assignments}"));
        for (name, value) in set {
            request = request.expression_attribute_values(format!(":{name}"), from_json(value));
            request = request.expression_attribute_names(format!("#{name}"), name);
        }
        let request = match revision {
            0 => request.condition_expression("attribute_not_exists(#revision)"),
            _ => request
                .condition_expression("#revision = :expected")
                .expression_attribute_values(":expected", from_json(revision.into())),
        };
        Box::pin(async move {
            match self.clients.check(request.send().await).await {
                Ok(reply) => Ok(Some(to_json(reply.attributes.unwrap_or_default()))),
                Err(error) if error.fault == ServiceFault::Conflict => Ok(None),
                Err(error) => Err(error),
            }
        })
    }

    fn count_wake_up<'a>(&'a self, id: &'a str) -> Call<'a, Attributes> {
        let request = self.update_item(id).update_expression("ADD wake_ups :one");
        let request = request.expression_attribute_values(":one", from_json(1.into()));
        Box::pin(
            async move { Ok(to_json(self.clients.check(request.send().await).await?.attributes.unwrap_or_default())) },
        )
    }

    fn delete<'a>(&'a self, id: &'a str) -> Call<'a, ()> {
        let request = self.clients.get(&self.region).delete_item().table_name(&self.table);
        let request = request.key("id", AttributeValue::S(id.to_owned()));
        Box::pin(async move { self.clients.check(request.send().await.map(drop)).await })
    }
}

fn from_json(value: Value) -> AttributeValue {
    serde_dynamo::to_attribute_value(value).expect("DynamoDB has a type for every JSON value")
}

/// A binary value has no JSON form, and reads as null. The worker never writes back what it doesn't know.
fn to_json(attributes: HashMap<String, AttributeValue>) -> Attributes {
    let value = |attribute| serde_dynamo::from_attribute_value(attribute).unwrap_or(Value::Null);
    attributes.into_iter().map(|(name, attribute)| (name, value(attribute))).collect()
}
