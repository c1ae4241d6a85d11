import { ArnFormat, Stack, Token, aws_stepfunctions as sfn } from "aws-cdk-lib";

/** The state machines that use a worker's activities. */
export interface Users {
  /** Those that the worker's stack can name. */
  readonly arns: string[];
  /** Those whose stack depends on the worker's, and whose name is not known before they are deployed. */
  readonly unnamed: sfn.CfnStateMachine[];
}

/** Looks in the worker's stack and in `otherStacks`, and adds the machines that are `listed`. */
export function findUsers(
  stack: Stack,
  activities: sfn.IActivity[],
  otherStacks: Set<Stack>,
  listed: sfn.IStateMachine[],
  own: Set<sfn.CfnStateMachine>,
): Users {
  const arns = machinesOf(stack)
    .filter((machine) => !own.has(machine) && uses(machine, activities))
    .map((machine) => machine.ref);

  // A reference back to such a machine would make the two stacks depend on each other.
  const definedHere = activities.filter((it) => Token.isUnresolved(it.activityArn) && it.stack === stack);
  const isDependent = (machine: sfn.CfnStateMachine): boolean => machine.stack !== stack && uses(machine, definedHere);
  const dependent = new Set([...otherStacks].flatMap(machinesOf).filter(isDependent));
  for (const machine of listed) {
    const resource = machine.node.defaultChild;
    if (resource instanceof sfn.CfnStateMachine && isDependent(resource)) {
      dependent.add(resource);
    } else if (!arns.some((arn) => asJson(stack, arn) === asJson(stack, machine.stateMachineArn))) {
      arns.push(machine.stateMachineArn);
    }
  }
  const unnamed: sfn.CfnStateMachine[] = [];
  for (const machine of dependent) {
    const resourceName = machine.stack.resolve(machine.stateMachineName);
    if (typeof resourceName === "string") {
      const arnFormat = ArnFormat.COLON_RESOURCE_NAME;
      arns.push(stack.formatArn({ service: "states", resource: "stateMachine", resourceName, arnFormat }));
    } else {
      unnamed.push(machine);
    }
  }
  return { arns, unnamed };
}

function machinesOf(stack: Stack): sfn.CfnStateMachine[] {
  const isOwn = (node: unknown): node is sfn.CfnStateMachine =>
    node instanceof sfn.CfnStateMachine && node.stack === stack;
  return stack.node.findAll().filter(isOwn);
}

function uses(machine: sfn.CfnStateMachine, activities: sfn.IActivity[]): boolean {
  const { stack } = machine;
  const definition = asJson(stack, [machine.definitionString, machine.definition, machine.definitionSubstitutions]);
  // A literal ARN stands inside a longer string, and a reference as an object of its own.
  const mention = (arn: string): string => (Token.isUnresolved(arn) ? asJson(stack, arn) : arn);
  return activities.some((activity) => definition.includes(mention(activity.activityArn)));
}

function asJson(stack: Stack, value: unknown): string {
  return JSON.stringify(stack.resolve(value) ?? null);
}
