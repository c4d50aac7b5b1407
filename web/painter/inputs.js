// Chooses what the painter displays below the painted λ. No DOM access.

import { findWidget, getSourceNode, getUpstreamSignature } from "../graph.js"

const BASE_LAMBDA_INPUTS = ["mask", "lambda_map"]
const RUN_HINT = "Run this node to show its inputs."

/** Returns the file selected in a Load Image node, which is available without a run. */
function getSelectedFile(node) {
  const isLoader = ["LoadImage", "LoadImageOutput"].includes(node?.type)
  const name = isLoader && !getSourceNode(node, "image") && findWidget(node, "image")?.value
  const parts = name && /^(?:(.*)\/)?(.+?)(?: \[(input|output|temp)\])?$/.exec(name)
  return parts && { filename: parts[2], subfolder: parts[1] ?? "", type: parts[3] ?? "input" }
}

/** Returns what each of the node's two output images depends on. */
export const getInputSignatures = (node) => ({
  image: getUpstreamSignature(node, ["image"]),
  baseLambda: findWidget(node, "background").value + getUpstreamSignature(node, BASE_LAMBDA_INPUTS),
})

/** `output` is the node's last UI output, and `outputSignatures` are the signatures of that run. */
export function getPainterInputs(node, output, outputSignatures) {
  const signatures = getInputSignatures(node)
  const getCurrentFile = (name, files) => signatures[name] === outputSignatures[name] && files?.[0]
  const imageSource = getSourceNode(node, "image")
  const selectedFile = getSelectedFile(imageSource)
  const imageFile = selectedFile || getCurrentFile("image", output.ultrastyle_photo)
  const hasBaseLambda = BASE_LAMBDA_INPUTS.some((name) => getSourceNode(node, name))
  const baseLambdaFile = hasBaseLambda && getCurrentFile("baseLambda", output.ultrastyle_under)
  let hint = ""
  if (!imageSource) hint = "Connect the content image to image."
  else if (!imageFile || (hasBaseLambda && !baseLambdaFile)) hint = RUN_HINT
  const missingImageHint = selectedFile
    ? `${selectedFile.filename} is missing. Upload an image in ${imageSource.title}.`
    : RUN_HINT
  return { imageFile, baseLambdaFile, hint, missingImageHint }
}
