// The same echo, as a Lambda handler.

/** @param {{value?: unknown}} input */
exports.handler = async (input) => ({ result: "SUCCESS", echo: input.value ?? null });
