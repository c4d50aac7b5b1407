// Follows a node's links as ComfyUI does when it builds a prompt. No DOM access.

const MODE_MUTED = 2
const MODE_BYPASSED = 4

export const findWidget = (node, name) => node.widgets?.find((widget) => widget.name === name)

function findSubgraphNode(subgraph) {
  const { rootGraph } = subgraph
  const nodes = [rootGraph, ...rootGraph.subgraphs.values()].flatMap((graph) => graph.nodes)
  return nodes.find((node) => node.subgraph === subgraph)
}

/** Returns the `{ node, outputIndex }` that supplies an input, or null if none does. */
function resolveInput(node, inputIndex, visitedLinks = new Set()) {
  // A subgraph node's `getInputLink` has another meaning.
  const link = node?.graph.links.get(node.inputs[inputIndex]?.link)
  if (!link || visitedLinks.has(link)) return null
  visitedLinks.add(link)
  if (link.originIsIoNode) {
    return resolveInput(findSubgraphNode(node.graph), link.origin_slot, visitedLinks)
  }
  const source = node.graph.getNodeById(link.origin_id)
  if (!source || source.mode === MODE_MUTED) return null
  if (source.type === "Reroute") return resolveInput(source, 0, visitedLinks)
  if (source.mode === MODE_BYPASSED) {
    const bypassIndex = source.inputs.findIndex((input) => input.type === link.type)
    return resolveInput(source, bypassIndex, visitedLinks)
  }
  return { node: source, outputIndex: link.origin_slot }
}

export const getSourceNode = (node, inputName) =>
  resolveInput(node, node.findInputSlot(inputName))?.node

/** Returns a string that changes with any link or widget value upstream of `inputNames`. */
export function getUpstreamSignature(node, inputNames) {
  const upstreamNodes = new Set()
  const describeInput = (target, inputIndex) => {
    const source = resolveInput(target, inputIndex)
    if (source) upstreamNodes.add(source.node)
    return source && [source.node.id, source.outputIndex]
  }
  const descriptions = inputNames.map((name) => describeInput(node, node.findInputSlot(name)))
  // The iteration includes the nodes that it adds.
  for (const upstream of upstreamNodes) {
    for (const innerNode of upstream.subgraph?.nodes ?? []) upstreamNodes.add(innerNode)
    const widgets = (upstream.widgets ?? []).filter(
      (widget) => widget.serialize !== false && widget.options?.serialize !== false,
    )
    descriptions.push([
      upstream.type,
      upstream.mode,
      widgets.map((widget) => widget.value),
      upstream.inputs.map((_, inputIndex) => describeInput(upstream, inputIndex)),
    ])
  }
  return JSON.stringify(descriptions)
}
