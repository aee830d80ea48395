// An attached image is kept as a data: URL, in a size of which the tab's storage holds several.

const LONGEST_SIDE = 1600;
const KEPT_AS_IT_IS = ["image/png", "image/jpeg", "image/webp"];
const SMALL_FILE_BYTES = 400_000;

/** Return a file's picture as a data: URL. It rejects if the browser cannot show the file as an image. */
export async function imageUrl(file) {
  const bitmap = await createImageBitmap(file);
  if (file.size <= SMALL_FILE_BYTES && KEPT_AS_IT_IS.includes(file.type)) return contentUrl(file);
  const scale = Math.min(1, LONGEST_SIDE / Math.max(bitmap.width, bitmap.height));
  const canvas = document.createElement("canvas");
  canvas.width = Math.ceil(bitmap.width * scale);
  canvas.height = Math.ceil(bitmap.height * scale);
  const context = canvas.getContext("2d");
  context.fillStyle = "white";
  context.fillRect(0, 0, canvas.width, canvas.height);
  context.drawImage(bitmap, 0, 0, canvas.width, canvas.height);
  return canvas.toDataURL("image/jpeg", 0.9);
}

function contentUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
}

export function thumbnail(url) {
  return Object.assign(new Image(), { src: url, alt: "An attached image" });
}

/** Return the content of a user's message: its text alone, or parts if it has images. */
export function contentOf(text, urls) {
  if (!urls.length) return text;
  const images = urls.map((url) => ({ type: "image_url", image_url: { url } }));
  return text ? [...images, { type: "text", text }] : images;
}
